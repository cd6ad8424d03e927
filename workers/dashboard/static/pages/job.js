// One job, or one task of an array: why it waits, what it asks for and uses, its output, its runs and its events.

import { useAnswer } from "../asking.js";
import { cut, drawn, html, jobLink, joined, meter, note, pill, section, table } from "../dom.js";
import * as format from "../format.js";
import { go, link, linkHere } from "../place.js";
import { labelsOf } from "../search.js";
import { Runs } from "./job_runs.js";
import { pastWaits, presentWait } from "./job_waits.js";

const LONGEST_TITLE = 300;

export function Job({ query: { run, ...query } }) {
  return drawn(useAnswer("job", query), (job) => html`<${Parts} job=${job} query=${query} run=${run} />`);
}

function Parts({ job, query, run }) {
  const [why, events] = [useAnswer("why", query), useAnswer("events", query)];
  const [label, isTask] = [format.label(job), "index" in job];
  const openTask = ({ key, target }) => key === "Enter" && go({ task: target.value.trim(), run: "" });
  return html`
    <div class="heading">
      <h1 title=${label}>${label.slice(0, LONGEST_TITLE)}${label.length > LONGEST_TITLE && "…"}</h1>
      ${pill(job.state)}
      <span class="tag">${isTask ? [`task ${job.index} of `, jobLink(job.id)] : `job ${job.id}`}</span>
      ${
        (job.tasks || isTask) &&
        html`<input type="text" inputmode="numeric" aria-label="Open a task" placeholder="Open a task by its index"
          onKeyDown=${openTask} />`
      }
    </div>
    <div class="stack">
      ${why.error ? drawn(why) : why.data && presentWait(why.data)}
      ${section("Details", [job.tasks && taskBar(job.tasks), facts(details(job))])}
      ${Object.keys(job.use).length > 0 && section("Asked for and used", use(job))}
      ${why.data && pastWaits(why.data)}
      ${job.attempts > 0 && html`<${Runs} job=${job} query=${query} picked=${run} />`}
      ${section("Events", drawn(events, story))}
    </div>
  `;
}

const taskBar = (tasks) => html`
  <div class="figures"><b>tasks</b>${format.progress(tasks)}</div>
  ${meter(
    tasks.total,
    ["succeeded", "failed", "cancelled", "running"].map((state) => [state, tasks[state]]),
  )}
`;

const facts = (values) =>
  html`<dl>
    ${Object.entries(values)
      .filter(([, value]) => value || value === 0)
      .map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;

function askedFor(job) {
  const alike = Map.groupBy(job.bundles.map(format.amounts), (text) => text);
  return [...alike].map(([text, all]) => (all.length > 1 ? `${all.length} × (${text})` : text)).join("; ");
}

function details(job) {
  const awaited = [...new Set(job.dependencies.map((each) => each.workload))];
  const waited = format.duration(job.started_at - job.submitted_at);
  return {
    Command: job.command && html`<code>${format.command(job)}</code>`,
    Function: job.function && html`<code>${job.function}</code>`,
    Directory: job.chdir && html`<code>${job.chdir}</code>`,
    Kind: job.kind !== "command" && job.kind,
    User: cut(job.user, link("jobs", { user: job.user })),
    Queue: cut(job.queue, link("jobs", { queue: job.queue })),
    Labels: labelsOf(job).length > 0 && labelsOf(job).map((label) => cut(label, link("jobs", { label }), "tag")),
    Priority: job.priority,
    Resources: askedFor(job),
    "Time limit": job.time_s && format.duration(job.time_s),
    After: awaited.length > 0 && joined(awaited.map((id) => jobLink(id))),
    Nodes: job.nodes.join(", "),
    Submitted: format.moment(job.submitted_at),
    Started: job.started_at && `${format.moment(job.started_at)}, after ${waited}`,
    Ended: job.ended_at && format.moment(job.ended_at),
    "Exit code": job.exit_code,
    Reason: job.reason,
    "Failed tasks": job.first_failed.length > 0 && failedTasks(job),
  };
}

function failedTasks({ first_failed: indexes, tasks }) {
  const links = indexes.map((task) => html`<a href=${linkHere({ task, run: "" })}>task ${task}</a>`);
  return [joined(links), tasks.failed > indexes.length && ` and ${format.count(tasks.failed - indexes.length)} more`];
}

function use(job) {
  const used = Object.entries(job.use).map(([name, text]) => [
    name.replace(/[cg]pu|^./g, (it) => it.toUpperCase()),
    text,
  ]);
  return [
    facts({ "Asked for": askedFor(job), ...Object.fromEntries(used) }),
    job.advice.map((text) => note(`It ${text}`)),
  ];
}

function story({ events, failures, total }) {
  const list = (told) =>
    table(
      { Event: "", Time: "", Type: "", Detail: "detail" },
      told.map(({ seq, time, type, text }) => [
        seq,
        html`<a href=${linkHere({ at: seq })} title="Go to this moment">${seq}</a>`,
        format.moment(time),
        html`<code>${type}</code>`,
        text,
      ]),
    );
  const hidden = total - events.length - failures.length;
  return html`
    ${failures.length > 0 && [note("The first failures:"), list(failures)]}
    ${hidden > 0 && note(`${format.plural(hidden, "earlier event")} not shown. Each task's page has its own.`)}
    ${list(events)}
  `;
}
