// Who has held how much, whose turn it is, and which GPUs are held and idle.

import { useContext } from "preact/hooks";
import { Subject, useAnswer } from "../asking.js";
import { choices, cut, drawn, html, leftOut, legend, meter, note, section, table } from "../dom.js";
import * as format from "../format.js";
import { hues } from "../hues.js";
import { link, linkHere } from "../place.js";
import { heading } from "../search.js";
import { Range, TimeAxis } from "./time_axis.js";

const PAUSE_MS = 5000;
const NAMES_DRAWN = 8;
const NAMES_LISTED = 50;
const SPANS = Object.entries({ "1h": "hour", "24h": "day", "": "week", "30d": "30 days", all: "whole log" });
const RESOURCES = { gpu: "GPU-hours", cpu: "CPU-hours" };

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export function Usage({ query }) {
  const { at, last, search } = query;
  const isPresent = useContext(Subject).live && !at;
  const hours = useAnswer("hours", { at, last }, { pauseMs: PAUSE_MS });
  const turns = useAnswer("turns", { at, search }, { pauseMs: PAUSE_MS });
  const idle = useAnswer("idle", isPresent && { search });
  const spans = SPANS.map(([span, text]) => [text, linkHere({ last: span }), (last ?? "") === span]);
  const noIdle = note("What running jobs use is not in the log, so only a live cluster's present shows it.");
  return html`
    ${heading("Usage", "user or queue", choices("Period", spans))}
    <div class="stack">
      ${["user", "queue"].map((by) =>
        section(
          `By ${by}`,
          drawn(hours, (data) => hoursBy(by, data, search)),
        ),
      )}
      ${section("Whose turn it is", drawn(turns, turnsTable))}
      ${section("Idle GPUs", isPresent ? drawn(idle, idleTable) : noIdle)}
    </div>
  `;
}

function hoursBy(by, { edges, ...all }, search = "") {
  const words = search.toLowerCase().split(/\s+/);
  const named = all[by].map((held) => ({ ...held, text: held.name ?? `(no ${by})` }));
  const found = named.filter(({ text }) => words.every((word) => text.toLowerCase().includes(word)));
  if (!found.length) return note(named.length ? `No ${by} matches.` : "Nothing ran in this time.");

  const [largest, rest] = [found.slice(0, NAMES_DRAWN), found.slice(NAMES_DRAWN)];
  const together = (resource) => edges.slice(1).map((_, at) => sum(rest.map((held) => held[resource][at])));
  const series = largest.map((held) => ({ ...held, hue: hues[by].of(held.name) }));
  if (rest.length)
    series.push({ text: `${format.count(rest.length)} others`, hue: "", gpu: together("gpu"), cpu: together("cpu") });

  const totals = { gpu: sum(named.flatMap((held) => held.gpu)), cpu: sum(named.flatMap((held) => held.cpu)) };
  const share = (held, resource) => [
    format.hours(sum(held[resource])),
    meter(totals[resource], [["used", sum(held[resource])]]),
  ];
  const rows = found
    .slice(0, NAMES_LISTED)
    .map((held) => [
      held.text,
      cut(held.text, held.name && link("jobs", { [by]: held.name }), "name"),
      share(held, "gpu"),
      share(held, "cpu"),
    ]);
  const charted = Object.keys(RESOURCES).filter((resource) => totals[resource] > 0);
  return html`
    ${note(`What was held since ${format.moment(edges[0])}, whether or not it was used.`)}
    <div class="quotas">${charted.map((resource) => columns(resource, series, edges))}</div>
    ${legend(series.map(({ hue, text }) => [hue, text]))}
    ${table({ Name: "job", "GPU-hours": "named share", "CPU-hours": "named share" }, rows)}
    ${leftOut(found.length - rows.length, `more ${by}s are`)}
  `;
}

/** A chart with a column for each period, in which the series are stacked. */
function columns(resource, series, edges) {
  const starts = edges.slice(0, -1);
  const most = Math.max(...starts.map((_, at) => sum(series.map((held) => held[resource][at]))));
  const part = (held, at) =>
    held[resource][at] > 0 &&
    html`<i class=${held.hue} style=${{ height: `${(100 * held[resource][at]) / most}%` }}
      title="${held.text} · ${format.hours(held[resource][at])} hours · from ${format.moment(starts[at])}" />`;
  return html`<div class="quota">
    <div class="figures">
      <b>${RESOURCES[resource]}</b>in each ${format.duration(edges[1] - edges[0])}
      <span class="aside">top: ${format.hours(most)}</span>
    </div>
    <div class="columns" role="img" aria-label="${RESOURCES[resource]} over time">
      ${starts.map((_, at) => html`<div>${series.map((held) => part(held, at))}</div>`)}
    </div>
    <${TimeAxis} range=${new Range(edges[0], edges.at(-1))} />
  </div>`;
}

function turnsTable({ turns, total }) {
  if (!turns.length) return note("Nobody matches who has used a queue in which users take turns.");
  const recent = ({ resource, hours }) =>
    resource
      ? `${format.hours(hours)} ${format.isSize(resource) ? `GiB-hours of ${resource}` : `${resource}-hours`}`
      : "nothing";
  const rows = turns.map((turn) => [
    JSON.stringify([turn.queue, turn.user]),
    cut(turn.queue, link("jobs", { queue: turn.queue })),
    cut(turn.user ?? "(no user)", turn.user && link("jobs", { queue: turn.queue, user: turn.user }), "name"),
    turn.place ?? html`<span class="faint">not in line</span>`,
    recent(turn),
    format.count(turn.waiting),
    turn.next && cut(turn.next.name ?? `job ${turn.next.workload}`, link("job", { job: turn.next.workload })),
    `holds ${format.amounts(turn.holds)}`,
  ]);
  const columns = {
    Queue: "",
    User: "",
    Turn: "named",
    "Recent usage": "named",
    Waiting: "named",
    "Next job": "named",
  };
  return html`
    ${note("At equal priority, whoever has used least goes first. What was used a week ago counts half.")}
    ${table({ ...columns, Now: "detail" }, rows)} ${leftOut(total - turns.length, "more users are")}
  `;
}

function idleTable({ jobs, measured }) {
  if (!jobs.length)
    return note(measured ? "No running job leaves its GPUs idle." : "No running job has GPUs that are measured.");
  const rows = jobs.map((job) => [
    job.id,
    cut(format.label(job), link("job", { job: job.id }), "name"),
    cut(job.user, job.user && link("jobs", { user: job.user })),
    cut(job.queue, link("jobs", { queue: job.queue })),
    job.idle_gpus,
    format.duration(job.gpu_idle_s),
    `on ${job.nodes.join(", ")}`,
  ]);
  return table({ Job: "job", User: "", Queue: "", GPUs: "named", "Idle for": "named", Where: "detail" }, rows);
}
