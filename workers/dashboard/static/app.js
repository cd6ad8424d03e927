// The frame: which page shows, at which moment, and keeping it up to date.
//
// A page is a function that fills `main` and returns `update(query, moment)`, which asks for its data and draws it.

import { inert } from "./dom.js";
import * as format from "./format.js";
import { job } from "./pages/job.js";
import { jobs } from "./pages/jobs.js";
import { nodes } from "./pages/nodes.js";
import { queues } from "./pages/queues.js";
import { timeline } from "./pages/timeline.js";
import { adjust, ask, link, place } from "./place.js";

const PAGES = new Map(Object.entries({ queues, nodes, timeline, jobs, job }));
const PAUSE_MS = 500;

const [main, problem, slider, when, latest, caption, source] = "page problem slider when latest moment source"
  .split(" ")
  .map((id) => document.getElementById(id));

let shown = {}; // The page's key and its `update`, the drawing under way, and whether that is stale already.
let moment = null;

function openPage() {
  const { page, job } = place();
  for (const tab of document.querySelectorAll("nav a")) {
    tab.href = link(tab.dataset.page);
    tab.ariaCurrent = tab.dataset.page === (page === "job" ? "jobs" : page) ? "page" : null;
  }
  const key = `${page} ${job}`;
  if (key === shown.key) return;
  if (main.contains(document.activeElement)) main.focus({ preventScroll: true });
  main.replaceChildren();
  scrollTo(0, 0);
  shown = { key, update: (PAGES.get(page) ?? queues)(main) };
}

function drawFrame(at) {
  document.title = `${inert(moment.name)} · cohortq`;
  document.body.classList.toggle("past", Boolean(at));
  source.textContent = inert(moment.name);
  latest.textContent = moment.live ? "Live" : "End";
  latest.ariaPressed = !at;
  caption.textContent = moment.seq ? `${format.moment(moment.time)} · event ${format.count(moment.seq)}` : "No events";
  slider.ariaValueText = caption.textContent;
  if (slider.matches(":active") || shown.stale) return;
  Object.assign(slider, { min: moment.first, max: moment.last, value: /^\d+$/.test(at) ? at : moment.seq });
}

/** Returns what went wrong, if anything did. */
async function draw(view) {
  const { page, ...query } = place();
  try {
    const asked = await ask("moment", query);
    if (view !== shown) return;
    moment = asked;
    drawFrame(query.at);
    const isTime = query.at && !/^\d+$/.test(query.at);
    if (isTime && !view.stale)
      adjust({ at: String(moment.seq) }); // So that it is looked up once.
    else await view.update(query, moment);
  } catch (error) {
    return error.message;
  }
}

/** One drawing of a page at a time. Whatever asks meanwhile is served by one more. */
function redraw(view = shown) {
  view.stale = true;
  view.drawing ??= (async () => {
    while (view.stale) {
      view.stale = false;
      const trouble = await draw(view);
      if (view !== shown) return;
      problem.textContent = inert(trouble ?? "");
      problem.hidden = !trouble;
      main.classList.toggle("outdated", Boolean(trouble));
    }
    view.drawing = null;
    main.ariaBusy = false;
  })();
  return view.drawing;
}

function navigated() {
  main.ariaBusy = true;
  openPage();
  return redraw();
}

/** A page that is slow to answer is asked less often, so that watching never loads the cluster. */
async function stayLive() {
  while (moment?.live !== false) {
    const began = performance.now();
    if (!document.hidden && !place().at) await redraw();
    await new Promise((resume) => setTimeout(resume, PAUSE_MS + 3 * (performance.now() - began)));
    const last = await ask("news", { seq: slider.max }).catch(() => null);
    if (last && place().at && !slider.matches(":active")) slider.max = last;
  }
}

slider.addEventListener("input", () => adjust({ at: slider.value === slider.max ? "" : slider.value }));
latest.addEventListener("click", () => adjust({ at: "" }));
when.addEventListener("keydown", (event) => event.key === "Enter" && adjust({ at: when.value.trim() }));
addEventListener("hashchange", navigated);
addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input[type=text], input[type=search]")) {
    event.preventDefault();
    search.focus();
  }
});
navigated().then(stayLive);
