// The frame, and which page it shows. A page is a component, which gets the address's parameters as `query`.

import { render } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import { Subject, useAnswer, useHealth } from "./asking.js";
import { drawn, html, inert } from "./dom.js";
import { setZone } from "./format.js";
import { Header } from "./header.js";
import { Job } from "./pages/job.js";
import { Jobs } from "./pages/jobs.js";
import { Nodes } from "./pages/nodes.js";
import { Queues } from "./pages/queues.js";
import { Timeline } from "./pages/timeline.js";
import { Usage } from "./pages/usage.js";
import { place } from "./place.js";

const PAGES = new Map(
  Object.entries({ queues: Queues, nodes: Nodes, timeline: Timeline, jobs: Jobs, job: Job, usage: Usage }),
);

function App() {
  const [about, health] = [useAnswer("about", {}), useHealth()];
  const { page, ...query } = place();
  const key = [page, query.job, query.task].join(" "); // A page with another key starts afresh, with no old data.
  const [, redraw] = useState();
  useLayoutEffect(() => addEventListener("hashchange", redraw), []);
  useLayoutEffect(() => {
    scrollTo(0, 0);
    if (document.activeElement === document.body) document.querySelector("main")?.focus({ preventScroll: true });
  }, [key]);
  if (!about.data) return html`<main>${drawn(about)}</main>`;

  const { name, live, zone } = about.data;
  setZone(zone);
  document.title = `${inert(name)} · cohortq`;
  const changes = !query.at && (live || Boolean(health.reading));
  return html`<${Subject.Provider} value=${{ live, changes, health }}>
    <${Header} name=${name} page=${page} at=${query.at} />
    <main tabindex="-1" class=${health.is_stale ? "stale" : ""}>
      <${PAGES.get(page) ?? Queues} key=${key} query=${query} />
    </main>
  <//>`;
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input:not([type=range])")) {
    event.preventDefault();
    search.focus();
  }
});
render(html`<${App} />`, document.getElementById("app"));
