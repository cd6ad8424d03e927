// Which job held which node, and past the present, what is expected to.

import { useAnswer } from "../asking.js";
import { cut, drawn, html, leftOut, legend, note, section, table } from "../dom.js";
import * as format from "../format.js";
import { hues } from "../hues.js";
import { link, linkHere } from "../place.js";
import { filters, heading, offeredBy } from "../search.js";
import { Range, TimeAxis, zoomButtons } from "./time_axis.js";

const FORECAST_PAUSE_MS = 5000;
const DAY_S = 86400;
const ROOMY_LANES = 12; // A node with more has thin ones.
const NARROWEST_TEXT_PX = 56;
const QUEUES_IN_LEGEND = 24;
const LISTED_AHEAD = 30;
const NOTHING_UPCOMING = { ends: {}, reservations: [], starts: [] };

// How a bar that didn't end well is drawn, and the sign before its name. Any other fate is a stop to make room.
const FATES = { failed: ["broken", "✕ "], lost: ["broken", "✕ "], cancelled: ["dropped", ""] };
const STOPPED = ["stopped", "↩ "];
const KEY = Object.entries({
  broken: "failed or lost",
  stopped: "preempted or moved",
  dropped: "cancelled",
  estimate: "estimate",
  reserved: "reserved",
  maintenance: "maintenance",
});

export function Timeline({ query }) {
  const answer = useAnswer("timeline", query);
  const { at, search, queue, user, label } = query;
  const asked = answer.data && { at, search, queue, user, label };
  const upcoming = useAnswer("upcoming", asked, { pauseMs: FORECAST_PAUSE_MS });
  const { bars = [], nodes = [] } = answer.data ?? {};
  const ahead = (!upcoming.loading && upcoming.data) || NOTHING_UPCOMING;
  return html`
    ${heading("Timeline", "job, id, user, queue or node")}
    ${filters({ ...offeredBy(bars), node: nodes.map((node) => node.name) })}
    ${drawn(answer, (data) => chart(data, ahead, query))} ${upcoming.error && drawn(upcoming)}
  `;
}

function chart(data, upcoming, query) {
  const { bars, nodes, now } = data;
  for (const queue of data.queues) hues.queue.of(queue); // In this order, a search or a reload changes no colour.
  const starts = query.node ? [] : upcoming.starts;
  if (!nodes.length && !starts.length) {
    return [
      note(Object.keys(query).some((name) => name !== "at") ? "Nothing matches." : "No node has joined."),
      cuts(data, upcoming),
    ];
  }
  const [ofNode, windows] = [Map.groupBy(bars, (bar) => bar.node), nodes.flatMap(maintenanceOf)];
  const rows = nodes.map((node) => ({
    title: cut(node.name, linkHere({ node: node.name })),
    key: node.name,
    windows: maintenanceOf(node),
    boxes: [
      ...(ofNode.get(node.name) ?? []).map((bar) => ran(bar, upcoming.ends[bar.grant], now)),
      ...upcoming.reservations.filter((run) => run.nodes.includes(node.name)).map((run) => expected(run, "reserved")),
    ],
  }));
  if (starts.length)
    rows.push({ title: "Expected starts", key: "", windows: [], boxes: starts.map((run) => expected(run)) });
  const boxes = rows.flatMap((row) => row.boxes);
  const range = query.from && query.to ? new Range(Number(query.from), Number(query.to)) : fitted(boxes, windows, now);
  const queues = [...new Set(boxes.map((box) => box.queue))].sort().slice(0, QUEUES_IN_LEGEND);
  const kinds = new Set(
    [...boxes, ...windows].flatMap((box) => [...box.kind.split(" "), box.expectedEnd && "estimate"]),
  );
  return html`
    <div class="heading">
      ${legend([...queues.map((queue) => [hues.queue.of(queue), queue]), ...KEY.filter(([kind]) => kinds.has(kind))])}
      ${zoomButtons(range)}
    </div>
    <div class="stack">
      <div class="card timeline">
        <div /><${TimeAxis} range=${range} zooms />
        ${rows.map((each) => row(each, range, now))}
      </div>
      ${cuts(data, upcoming)}
      ${whatComesNext([...boxes, ...windows], now)}
    </div>
  `;
}

const cuts = (data, upcoming) => [
  data.bars_left_out > 0 &&
    note(`${format.plural(data.bars_left_out, "earlier bar")} not shown. Search, filter, or zoom to them.`),
  data.read_since &&
    note(`The log is read only from ${format.moment(data.read_since)}. A search, or zooming out, reads further back.`),
  leftOut(data.nodes_left_out, "more nodes are"),
  upcoming.starts_left_out > 0 &&
    note(`No start is drawn for ${format.plural(upcoming.starts_left_out, "waiting job")}. Their pages say more.`),
];

// A box is what is drawn of a bar, an expected run or a maintenance window. `next` is its next time and step.

const nameOf = ({ job, label }) => (label === `job ${job}` ? label : `${label} (job ${job})`);

function ran(bar, expectedEnd, now) {
  const [kind, sign] = bar.fate ? (FATES[bar.fate] ?? STOPPED) : ["", ""];
  const end = bar.end ?? Math.max(now, bar.start);
  const others = bar.other_jobs > 0 && `and ${format.plural(bar.other_jobs, "other job")}`;
  const state = bar.fate ?? (bar.end === null && "running");
  const story = [
    nameOf(bar),
    others,
    bar.user,
    bar.queue,
    format.moment(bar.start),
    format.duration(end - bar.start),
    state,
  ];
  const box = { ...bar, key: `${bar.grant} ${bar.start}`, kind, end, text: sign + bar.label, story };
  const isExpected = bar.end === null && expectedEnd > now;
  return isExpected ? { ...box, expectedEnd, next: [expectedEnd, "is expected to end"] } : box;
}

function expected(run, kind = "") {
  const what = kind ? `is reserved a start on ${run.nodes.join(", ")}` : "is expected to start";
  const story = [nameOf(run), run.user, run.queue, `${what} at ${format.moment(run.start)}`, "an estimate"];
  return {
    ...run,
    key: `${kind} ${run.job}`,
    kind: `estimate ${kind}`,
    text: run.label,
    story,
    next: [run.start, what],
  };
}

const maintenanceOf = (node) =>
  node.maintenance.map(([start, end, reason]) => {
    const what = `maintenance until ${end ? format.moment(end) : "it is uncordoned"}${reason && ` (${reason})`}`;
    const story = [node.name, `from ${format.moment(start)}`, what];
    return {
      key: `${node.name} ${start}`,
      kind: "maintenance",
      label: node.name,
      start,
      end: end ?? Infinity,
      story,
      next: [start, `has ${what}`],
    };
  });

/** All that ran, and as far ahead again, or further if that takes in the first thing that begins within a day. */
function fitted(boxes, windows, now) {
  const start = Math.min(now, ...boxes.map((box) => box.start));
  const soon = [...boxes, ...windows].filter((box) => box.start < now + DAY_S);
  const lastEnd = Math.max(...soon.map((box) => box.expectedEnd ?? Math.min(box.end, box.start + DAY_S)));
  const firstStart = Math.min(...soon.filter((box) => box.start > now).map((box) => box.start));
  const furthest = now + Math.max(now - start, firstStart < Infinity ? 1.5 * (firstStart - now) : 0);
  return soon.length ? new Range(start, Math.min(lastEnd, furthest)) : new Range(now - 60, now);
}

function row({ title, key, boxes, windows }, range, now) {
  const inRange = (box) => range.overlaps(box.start, box.expectedEnd ?? box.end);
  const shortestNamed = (range.span * NARROWEST_TEXT_PX) / innerWidth;
  const lanes = inLanes(boxes.filter(inRange));
  const shade = (box) =>
    html`<div class="maintenance" style=${range.box(box.start, box.end)} title=${box.story.join(" · ")} />`;
  return html`
    <h2 key="title ${key}">${title}</h2>
    <div key="lanes ${key}" class=${lanes.count > ROOMY_LANES ? "lane thin" : "lane"}
      style=${{ "--lanes": lanes.count }}>
      ${now < range.end && html`<div class="future" style=${range.box(now, Infinity)} />`}
      ${windows.filter(inRange).map(shade)}
      ${lanes.placed.flatMap(([box, lane]) => bar(box, lane, range, shortestNamed))}
    </div>
  `;
}

function bar(box, lane, range, shortestNamed) {
  const part = (key, kind, from, to, story, text) =>
    range.overlaps(from, to) &&
    html`<a key="${key} ${lane}" href=${link("job", { job: box.job })} class="${hues.queue.of(box.queue)} ${kind}"
      style=${{ ...range.box(from, to), "--lane": lane }} title=${story.filter(Boolean).join(" · ")}>
      ${to - from > shortestNamed && html`<span>${text}</span>`}
    </a>`;
  const ending = box.expectedEnd && [
    nameOf(box),
    `is expected to end at ${format.moment(box.expectedEnd)}`,
    "an estimate",
  ];
  return [
    part(box.key, box.kind, box.start, box.end, box.story, box.text),
    ending && part(`${box.key} end`, "estimate", box.end, box.expectedEnd, ending, box.text),
  ];
}

/** Each box goes in the first lane that is free when it starts. */
function inLanes(boxes) {
  const freeFrom = [];
  const placed = boxes
    .toSorted((a, b) => a.start - b.start || a.grant - b.grant)
    .map((box) => {
      const free = freeFrom.findIndex((time) => time <= box.start + 0.001);
      const lane = free < 0 ? freeFrom.length : free;
      freeFrom[lane] = box.expectedEnd ?? box.end;
      return [box, lane];
    });
  return { placed, count: Math.max(1, freeFrom.length) };
}

function whatComesNext(boxes, now) {
  const ahead = boxes.filter((box) => box.next?.[0] >= now);
  const once = [...new Map(ahead.map((box) => [`${box.job ?? box.label} ${box.next}`, box]))];
  const rows = once
    .sort(([, a], [, b]) => a.next[0] - b.next[0])
    .map(([key, { job, label, user, next }]) => [
      key,
      `${job ? "≈ " : ""}${format.near(next[0], now)}`,
      `in ${format.duration(next[0] - now)}`,
      cut(label, job && link("job", { job }), "name"),
      cut(user),
      next[1],
    ]);
  const columns = { When: "", "From now": "faint", What: "", User: "", Detail: "detail" };
  const content = [
    note("These are estimates, from time limits and past run times. Later submissions may go first."),
    table(columns, rows.slice(0, LISTED_AHEAD)),
    leftOut(rows.length - LISTED_AHEAD, "later ones are"),
  ];
  return rows.length > 0 && section("What comes next", content);
}
