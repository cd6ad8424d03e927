// One job: why it waits, what it asks for, its runs, its output and its events.

import { fill, h, meter, note, pill, table } from "../dom.js";
import * as format from "../format.js";
import { ask, link } from "../place.js";
import { progress } from "./jobs.js";

const RUNS_SHOWN = 50;
const COLOURS = /\x1b\[[0-9;]*[mK]/g;

const section = (title, ...children) => h("section.card", {}, h(".title", {}, h("h2", {}, title)), children);
const runName = (run) => `${run.index}-${run.attempt}-${run.rank ?? 0}`;

export function job(main) {
  const top = h(".heading");
  const [why, facts, past, runs, events] = Array.from({ length: 5 }, () => h(""));
  const output = new Output();
  main.append(top, h(".stack", {}, why, facts, past, output.element, runs, events));

  return async (query, moment) => {
    const job = await ask("job", query);
    fill(top, h("h1", {}, format.label(job).slice(0, 300)), pill(job.state), h("span.tag", {}, `job ${job.id}`));
    fill(facts, section("Details", job.tasks && taskBar(job.tasks), details(job)));
    fill(runs, job.runs.length > 0 && section("Runs", runsTable(job.runs, moment.time)));
    await Promise.all([
      ask("why", query).then((answer) => {
        fill(why, explanation(answer));
        fill(past, pastWaits(answer));
      }),
      ask("events", query).then((story) => fill(events, section("Events", eventsTable(story, query)))),
      output.update(job, query, moment.live),
    ]);
  };
}

const explanation = ({ obstacles, turn }) =>
  obstacles.length > 0 &&
  h(".why", {}, section("Why it waits", [obstacles.map(obstacle), turn && h("p", {}, turn.text)]));

function obstacle({ reason, text, wakes, holders = [], ruled_out_text: ruledOut }) {
  const holder = ({ workload, name, user, queue, holds }) =>
    h(
      "li",
      {},
      h("a", { href: link("job", { job: workload }) }, name ?? `job ${workload}`),
      ` (${[user, queue].filter(Boolean).join(", ")}) holds ${format.amounts(holds)}`,
    );
  return h(
    ".obstacle",
    {},
    h("span.pill.pending", {}, reason),
    h("p", {}, text),
    h(
      "ul",
      {},
      holders.map(holder),
      Boolean(ruledOut) && !text.includes(ruledOut) && h("li", {}, `Nodes ruled out: ${ruledOut}.`),
      h("li", {}, `It is woken by ${wakes}.`),
    ),
  );
}

function pastWaits({ starts, preemptions, requeues }) {
  const rival = ({ workload, name, user }, at) => [
    at > 0 && ", ",
    h("a", { href: link("job", { job: workload }) }, name ?? `job ${workload}`),
    user && ` of ${user}`,
  ];
  const sentence = (start, rivals) => rivals.length > 0 && [` ${start} `, rivals.map(rival), "."];
  const admission = ({ waited_s, held_up_by, preempted, let_in_by: cause }) => {
    const split = Object.entries(waited_s).map(([reason, seconds]) => `${format.duration(seconds)} (${reason})`);
    const subject = cause?.workload
      ? [" of ", h("a", { href: link("job", { job: cause.workload }) }, `job ${cause.workload}`)]
      : cause?.node && ` of ${cause.node}`;
    return [
      split.length ? `Admitted after waiting ${split.join(", ")}.` : "Admitted at once.",
      sentence("It was held up by", held_up_by),
      split.length > 0 && cause && [` It was let in by ${cause.type}`, subject, "."],
      sentence("It preempted", preempted),
    ];
  };
  const preemption = ({ by, by_label, by_queue, rule }) => [
    "Preempted by ",
    h("a", { href: link("job", { job: by }) }, by_label),
    ` of ${by_queue}, under the rule ${rule}.`,
  ];
  const told = (turn) => (turn.reason ? `Requeued. ${turn.reason}` : (turn.by ? preemption : admission)(turn));
  const turns = [...starts, ...preemptions, ...requeues].sort((a, b) => a.seq - b.seq).slice(-RUNS_SHOWN);
  const rows = turns.map((turn) => [format.moment(turn.time), h("span.detail", {}, told(turn))]);
  return rows.length > 0 && section("How it waited", table(["Time.wide", "What happened"], rows));
}

const taskBar = (tasks) => [
  h(".figures", {}, h("b", {}, "tasks"), progress(tasks)),
  meter(
    tasks.total,
    ["succeeded", "failed", "cancelled", "running"].map((state) => [state, tasks[state]]),
  ),
];

function details(job) {
  const alike = Map.groupBy(job.bundles.map(format.amounts), (text) => text);
  const facts = {
    Command: job.command && h("code", {}, format.command(job)),
    Directory: job.chdir && h("code", {}, job.chdir),
    Kind: job.kind === "command" ? null : job.kind,
    User: job.user,
    Queue: job.queue,
    Priority: job.priority,
    Resources: [...alike].map(([text, all]) => (all.length > 1 ? `${all.length} × (${text})` : text)).join("; "),
    "Time limit": job.time_s && format.duration(job.time_s),
    After: job.dependencies.length
      ? [...new Set(job.dependencies.map((each) => each.workload))].map((id) => [
          h("a", { href: link("job", { job: id }) }, id),
          " ",
        ])
      : null,
    Nodes: job.nodes.join(", ") || null,
    Submitted: format.moment(job.submitted_at),
    Started:
      job.started_at && `${format.moment(job.started_at)}, after ${format.duration(job.started_at - job.submitted_at)}`,
    Ended: job.ended_at && format.moment(job.ended_at),
    "Exit code": job.exit_code,
    Reason: job.reason,
    "Failed tasks": job.failed_indexes || null,
  };
  const known = Object.entries(facts).filter(([, value]) => value !== null);
  return h(
    "dl",
    {},
    known.map(([name, value]) => h("", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

function runsTable(runs, now) {
  const rows = runs
    .slice(-RUNS_SHOWN)
    .map((run) => [
      run.index,
      run.attempt,
      run.rank,
      run.node,
      run.devices?.join(", "),
      format.moment(run.started_at),
      format.duration((run.ended_at ?? now) - run.started_at),
      run.ended_at ? (run.ending ?? run.exit_code) : pill("running"),
    ]);
  return table(["Index", "Attempt", "Rank.wide", "Node", "GPUs.wide", "Started.wide", "Time", "Exit"], rows);
}

function eventsTable({ events, total }, query) {
  const rows = events.map(({ seq, time, type, text }) => [
    h("a", { href: link("job", { job: query.job, at: seq }), title: "Go to this moment" }, seq),
    format.moment(time),
    h("code", {}, type),
    h("span.detail", {}, text),
  ]);
  const earlier = total > events.length && note(`${format.count(total - events.length)} earlier events are not shown.`);
  return [earlier, table(["Event", "Time.wide", "Type", "Detail"], rows)];
}

/** The end of one run's output. It follows the latest run until the reader picks another. */
class Output {
  picker = h("select", { "aria-label": "Run" });
  streams = {
    stdout: h("pre", { tabindex: 0, "aria-label": "stdout" }),
    stderr: h("pre.stderr", { tabindex: 0, "aria-label": "stderr" }),
  };
  notice = h("");
  element = section("Output", this.notice, Object.values(this.streams));

  constructor() {
    this.element.hidden = true;
    this.element.firstChild.append(this.picker);
    this.picker.addEventListener("change", () => {
      this.picked = this.picker.value;
      this.load();
    });
  }

  async update(job, query, live) {
    const runs = job.kind === "group" ? [] : job.runs.filter((run) => run.node);
    this.element.hidden = !live || !runs.length;
    if (this.element.hidden) return;
    this.query = query;
    const words = (run) => [
      job.tasks && `task ${run.index}`,
      `attempt ${run.attempt}`,
      "rank" in run && `rank ${run.rank}`,
    ];
    if (document.activeElement !== this.picker) {
      fill(
        this.picker,
        runs.map((run) => h("option", { value: runName(run) }, words(run).filter(Boolean).join(", "))),
      );
      this.picker.value = runs.map(runName).includes(this.picked) ? this.picked : runName(runs.at(-1));
    }
    this.picker.hidden = runs.length < 2;
    await this.load();
  }

  async load() {
    const answer = await ask("output", { ...this.query, run: this.picker.value }).catch((error) => ({ error }));
    fill(this.notice, !answer.stdout && !answer.stderr && note(answer.error?.message ?? "It has written nothing."));
    for (const [name, pane] of Object.entries(this.streams)) {
      const atEnd = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 8;
      // As in a terminal, a carriage return starts the line again, which is how progress bars are drawn.
      const lines = (answer[name] ?? "").replace(COLOURS, "").split("\n");
      fill(pane, lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n"));
      if (atEnd) pane.scrollTop = pane.scrollHeight;
    }
  }
}
