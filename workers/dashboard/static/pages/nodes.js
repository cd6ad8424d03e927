// Each node: what is free on it, and who has each GPU.

import { useContext } from "preact/hooks";
import { Subject, useAnswer } from "../asking.js";
import { cut, drawn, html, leftOut, meter, note, pill } from "../dom.js";
import { amount, count, label, moment } from "../format.js";
import { link } from "../place.js";
import { heading, labelsOf } from "../search.js";

export function Nodes({ query }) {
  const { changes, health } = useContext(Subject);
  const isUnsure = changes && health.is_stale; // Nobody would record a node's death.
  const none = note(query.search ? "No node matches." : "No node has joined.");
  const cards = ({ nodes, jobs, total }) => html`
    <div class="cards narrow">${nodes.map((node) => card(node, jobs, isUnsure))}</div>
    ${total ? leftOut(total - nodes.length, "more nodes are") : none}
  `;
  return html`${heading("Nodes", "name, state, label, job or user")} ${drawn(useAnswer("nodes", query), cards)}`;
}

function card(node, jobs, isUnsure) {
  const tags = [...labelsOf(node), ...node.taints.map(({ key, value, effect }) => `taint ${key}=${value}:${effect}`)];
  const alive = node.state !== "dead";
  const gpus = alive ? node.gpus.map((each) => gpu(each, jobs)) : [];
  const resources = Object.entries(alive ? node.capacity : {}).filter(([, whole]) => whole > 0);
  const state =
    isUnsure && alive
      ? html`<span class="pill cancelled" title="It was ${node.state}">unknown</span>`
      : pill(node.state);
  return html`<section key=${node.name} class="card node ${node.state}">
    <div class="title">
      <h2>${cut(node.name, link("timeline", { node: node.name }))}</h2>
      ${state}
      ${alive && html`<span class="aside">${count(node.running)} running</span>`}
    </div>
    ${notes(node).filter(Boolean).map(note)}
    ${resources.map(([resource, whole]) => room(resource, node.free[resource], whole))}
    ${gpus.length > 0 && html`<ul class="gpus" aria-label="GPUs">${gpus}</ul>`}
    ${tags.length > 0 && html`<div class="tags">${tags.map((tag) => cut(tag, null, "tag"))}</div>`}
  </section>`;
}

const notes = (node) => [
  node.death && `Dead since ${moment(node.death.time)}, as ${node.death.reason}.`,
  node.silent_since && `Silent since ${moment(node.silent_since)}.`,
  ...Object.entries(node.awaited ?? {}).map(([job, until]) => `Job ${job} is waited for until ${moment(until)}.`),
  node.reason,
  ...(node.maintenance ?? []).map(maintenance),
  node.only_for && `Only for ${node.only_for}, as its worker isn't root.`,
  node.missing_accounts && `Can't find the Unix account of ${node.missing_accounts.join(", ")}.`,
  node.gpu_fault,
];

function maintenance({ starts_at, ends_at, reason, begun }) {
  const when = `from ${moment(starts_at)} until ${ends_at ? moment(ends_at) : "it is uncordoned"}`;
  // Once a window has begun, its reason is that of the node's cordon, which is shown already.
  return begun ? `Out of service ${when}.` : `Maintenance is planned ${when}${reason && ` (${reason})`}.`;
}

const room = (resource, free, whole) => html`
  <div class="figures"><b>${resource}</b>${amount(resource, free)} of ${amount(resource, whole)} free</div>
  ${meter(whole, [["used", whole - free]])}
`;

function gpu({ device, free, occupied, jobs: ids }, jobs) {
  const holder = (id) => [
    cut(jobs[id] ? label(jobs[id]) : `job ${id}`, link("job", { job: id })),
    cut(jobs[id]?.user, null, "faint"),
  ];
  return html`<li class=${occupied ? "occupied" : ""} style=${{ "--taken": `${100 * (1 - free)}%` }}>
    <b>GPU ${device}</b>
    ${ids.map(holder)}
    ${
      occupied
        ? html`<span title="A process that cohortq didn't start uses it">occupied</span>`
        : !ids.length && html`<span class="faint">free</span>`
    }
  </li>`;
}
