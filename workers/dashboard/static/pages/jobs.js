// The list of jobs, newest first.

import { useAnswer } from "../asking.js";
import { choices, cut, drawn, html, jobLink, leftOut, note, pill, table } from "../dom.js";
import * as format from "../format.js";
import { link, linkHere } from "../place.js";
import { filters, heading, labelsOf, offeredBy } from "../search.js";

const FORECAST_PAUSE_MS = 5000;
const NODES_NAMED = 8;

export function Jobs({ query }) {
  const answer = useAnswer("jobs", query);
  const { jobs = [], counts = {} } = answer.data ?? {};
  const waiting = jobs.filter((job) => job.waits?.reason).map((job) => job.id);
  const asked = waiting.length > 0 && { at: query.at, jobs: waiting.join(" ") };
  const starts = useAnswer("starts", asked, { pauseMs: FORECAST_PAUSE_MS });

  const choice = (state, text) => [text, linkHere({ state }), (query.state ?? "") === state];
  const states = Object.entries(counts).map(([state, count]) => choice(state, `${state} ${format.count(count)}`));
  return html`
    ${heading("Jobs", "any word in a row", choices("States", [choice("", "all"), ...states]))}
    ${filters(offeredBy(jobs))}
    ${drawn(answer, (data) => list(data, starts, query))}
  `;
}

function list({ jobs, total, unlisted, now }, starts, query) {
  const isNarrowed = ["search", "state", "queue", "user", "label"].some((name) => query[name]);
  const rows = jobs.map((job) => [
    job.id,
    job.id,
    [
      cut(format.label(job), link("job", { job: job.id }), "name"),
      labelsOf(job).map((label) => cut(label, linkHere({ label }), "tag")),
    ],
    pill(job.state),
    cut(job.queue, linkHere({ queue: job.queue })),
    cut(job.user, linkHere({ user: job.user })),
    format.duration((job.ended_at ?? now) - (job.started_at ?? job.submitted_at)),
    job.waits?.reason && expectedStart(starts.data?.starts[job.id], starts.error, now),
    detail(job),
  ]);
  const columns = { Id: "id", Job: "job", State: "state", Queue: "", User: "", Time: "", "Expected start": "named" };
  return html`
    ${
      jobs.length > 0
        ? html`<div class="card flush">${table({ ...columns, Detail: "detail" }, rows)}</div>`
        : note(isNarrowed ? "No job matches." : "There are no jobs yet.")
    }
    ${/^\d+$/.test(query.search ?? "") && unlisted > 0 && note(jobLink(query.search, `Open job ${query.search}`))}
    ${leftOut(total - jobs.length, "older jobs are")}
    ${
      unlisted > 0 &&
      note(
        `${format.plural(unlisted, "job")} ended too long ago for lists and filters. To open one, search for its id.`,
      )
    }
  `;
}

function expectedStart(start, error, now) {
  if (!start) return html`<span class="faint" title=${error}>${error ? "unknown" : "…"}</span>`;
  const text = start.expected_start === null ? "unknown" : `≈ ${format.near(start.expected_start, now)}`;
  return html`<span class="estimated" title=${start.estimate}>${text}</span>`;
}

function detail(job) {
  const parts = [job.tasks && job.attempts > 0 && format.progress(job.tasks)];
  if (job.state === "pending") parts.push(job.waits?.text);
  else if (job.state === "running") parts.push(onNodes(job.nodes), !job.waits?.reason && job.waits?.text);
  else parts.push(job.reason ?? (job.exit_code && `exit code ${job.exit_code}`));
  return parts.filter(Boolean).join("; ") || null;
}

function onNodes(nodes) {
  const others = nodes.length > NODES_NAMED ? ` and ${format.count(nodes.length - NODES_NAMED)} more` : "";
  return nodes.length > 0 && `on ${nodes.slice(0, NODES_NAMED).join(", ")}${others}`;
}
