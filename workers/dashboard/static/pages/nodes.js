// Each node: what is in use on it, and who has each GPU.

import { fill, h, meter, note, pill } from "../dom.js";
import { amount, count, moment } from "../format.js";
import { ask, link } from "../place.js";
import { heading, rest } from "../search.js";

export function nodes(main) {
  const [cards, footer] = [h(".cards.narrow"), h("")];
  main.append(heading("Nodes", "name, state or label"), cards, footer);

  return async (query) => {
    const { nodes, total } = await ask("nodes", query);
    fill(cards, nodes.map(card));
    fill(footer, total ? rest(nodes.length, total) : note(query.search ? "No node matches." : "No node has joined."));
  };
}

function card(node) {
  const tags = [
    ...Object.entries(node.labels).map(([key, value]) => `${key}=${value}`),
    ...node.taints.map(({ key, value, effect }) => `taint ${key}=${value}:${effect}`),
  ];
  const alive = node.state !== "dead";
  const name = h("h2", {}, h("a", { href: link("timeline", { search: node.name }) }, node.name));
  return h(
    `section.card.node.${node.state}`,
    {},
    h(".title", {}, name, pill(node.state), h("span.aside", {}, `${count(node.running)} running`)),
    Object.entries(node.awaited ?? {}).map(([job, until]) => note(`Job ${job} is waited for until ${moment(until)}.`)),
    node.reason && note(node.reason),
    (node.maintenance ?? []).map(maintenance),
    node.gpu_fault && note(node.gpu_fault),
    Object.entries(alive ? node.capacity : {}).map(
      ([resource, whole]) => whole > 0 && use(resource, whole - node.free[resource], whole),
    ),
    alive && node.gpus.length > 0 && h("ul.gpus", { "aria-label": "GPUs" }, node.gpus.map(gpu)),
    tags.length > 0 &&
      h(
        ".tags",
        {},
        tags.map((tag) => h("span.tag", {}, tag)),
      ),
  );
}

function maintenance({ starts_at, ends_at, reason, begun }) {
  const when = `from ${moment(starts_at)} until ${ends_at ? moment(ends_at) : "it is uncordoned"}`;
  // Once a window has begun, its reason is that of the node's cordon, which is shown already.
  return note(begun ? `Out of service ${when}.` : `Maintenance is planned ${when}${reason && ` (${reason})`}.`);
}

const use = (resource, used, whole) => [
  h(".figures", {}, h("b", {}, resource), `${amount(resource, used)} of ${amount(resource, whole)}`),
  meter(whole, [["used", used]]),
];

function gpu({ device, free, occupied, jobs }) {
  const holders = jobs.map((job) => h("a", { href: link("job", { job }) }, `job ${job}`));
  const style = { "--taken": `${100 * (1 - free)}%` };
  const others = occupied && h("span", { title: "A process that cohortq didn't start uses it" }, "occupied");
  return h(
    `li.${occupied ? "occupied" : ""}`,
    { style },
    h("b", {}, `GPU ${device}`),
    holders,
    others || (!jobs.length && h("span", {}, "free")),
  );
}
