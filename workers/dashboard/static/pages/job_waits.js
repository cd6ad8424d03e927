// What `cohortq why` says of a job: why it waits, and how its earlier waits went.

import { html, jobLink, joined, note, pill, section, table } from "../dom.js";
import * as format from "../format.js";

const TURNS_SHOWN = 50;

const rival = ({ workload, name, user }) => [jobLink(workload, name ?? undefined), user && ` of ${user}`];
const naming = (start, rivals) => rivals.length > 0 && [` ${start} `, joined(rivals.map(rival)), "."];
const byReason = (waited) =>
  Object.entries(waited)
    .map(([reason, seconds]) => `${format.duration(seconds)} (${reason})`)
    .join(", ");

export function presentWait({ obstacles, turn, estimate, held_up_by: rivals }) {
  const paragraphs = [turn?.text, naming("So far it has been held up by", rivals), estimate].filter(Boolean);
  const content = [obstacles.map(obstacle), paragraphs.map((text) => html`<p>${text}</p>`)];
  return obstacles.length > 0 && html`<div class="why">${section("Why it waits", content)}</div>`;
}

function obstacle({ reason, text, wakes, holders = [], ruled_out_text: ruledOut }) {
  const holder = (each) => html`<li>${rival(each)}, in ${each.queue}, holds ${format.amounts(each.holds)}</li>`;
  return html`<div class="obstacle">
    ${pill("pending", reason)}
    <p>${text}</p>
    <ul>
      ${holders.map(holder)}
      ${Boolean(ruledOut) && !text.includes(ruledOut) && html`<li>Nodes ruled out: ${ruledOut}.</li>`}
      <li>It is woken by ${wakes}.</li>
    </ul>
  </div>`;
}

// An array has many starts with no wait before them.
const isWorthTelling = (start, at) => at === 0 || byReason(start.waited_s) || start.preempted.length > 0;

export function pastWaits({ starts, preemptions, requeues }) {
  const turns = [
    ...starts.filter(isWorthTelling).map((start) => [start, admission(start)]),
    ...preemptions.map((stop) => [stop, preemption(stop)]),
    ...requeues.map((requeue) => [requeue, `Requeued. ${requeue.reason}`]),
  ].sort(([a], [b]) => a.seq - b.seq);
  const rows = turns.slice(-TURNS_SHOWN).map(([{ seq, time }, told]) => [seq, format.moment(time), told]);
  const earlier =
    turns.length > rows.length && note(`Only the latest ${rows.length} of ${format.count(turns.length)} are shown.`);
  return rows.length > 0 && section("How it waited", [earlier, table({ Time: "", "What happened": "detail" }, rows)]);
}

function admission({ waited_s: waited, held_up_by: rivals, preempted, let_in_by: cause }) {
  const subject = cause?.workload ? [" of ", jobLink(cause.workload)] : cause?.node && ` of ${cause.node}`;
  return [
    byReason(waited) ? `Admitted after waiting ${byReason(waited)}.` : "Admitted at once.",
    naming("It was held up by", rivals),
    byReason(waited) && cause && [` It was let in by ${cause.type}`, subject, "."],
    naming("It preempted", preempted),
  ];
}

const preemption = ({ by, by_label: label, by_queue: queue, rule }) =>
  html`Preempted by ${jobLink(by, label)} of ${queue}, under the rule ${rule}.`;
