// Which job held which node, over time.

import { fill, h, note } from "../dom.js";
import * as format from "../format.js";
import { ask, link } from "../place.js";
import { heading, rest } from "../search.js";

const NODES_SHOWN = 100;
const NARROWEST_LABEL_PX = 56;
const HUES = 6;
const TICKS = [0, 0.25, 0.5, 0.75, 1];

export function timeline(main) {
  const [key, chart] = [h(".legend"), h("")];
  main.append(heading("Timeline", "node, queue or job", key), chart);

  return async (query, moment) => {
    const { bars } = await ask("timeline", query);
    const queues = [...new Set(bars.map((bar) => bar.queue))].sort();
    const hue = (queue) => `hue${queues.indexOf(queue) % HUES}`;
    const troubled = bars.some((bar) => bar.fate) && h("span", {}, h("i.troubled"), "failed or stopped");
    fill(
      key,
      queues.slice(0, 2 * HUES).map((queue) => h("span", {}, h(`i.${hue(queue)}`), queue)),
      troubled,
    );
    if (!bars.length) return fill(chart, note(query.search ? "Nothing matches." : "Nothing has run on a node yet."));

    const start = Math.min(...bars.map((bar) => bar.start));
    const span = Math.max(...bars.map((bar) => bar.end ?? moment.time), start + 0.01) - start;
    const labelled = (span * NARROWEST_LABEL_PX) / chart.clientWidth; // The shortest bar that has room for text.
    const share = (seconds) => `${(100 * seconds) / span}%`;
    const draw = (bar) => {
      const took = (bar.end ?? moment.time) - bar.start;
      const story = [
        bar.label,
        bar.queue,
        format.clock(bar.start),
        format.duration(took),
        bar.fate ?? (bar.end ? "" : "running"),
      ];
      const attributes = {
        href: link("job", { job: bar.job }),
        title: story.filter(Boolean).join(" · "),
        style: { left: share(bar.start - start), width: share(took) },
      };
      return h(
        `a.${hue(bar.queue)}.${bar.fate ? "troubled" : ""}`,
        attributes,
        h("span", { hidden: took < labelled }, bar.label),
      );
    };
    const nodes = [...Map.groupBy(bars, (bar) => bar.node)].sort(([a], [b]) =>
      a.localeCompare(b, "en", { numeric: true }),
    );
    const rows = nodes.slice(0, NODES_SHOWN).map(([node, held]) => [
      h("h2", {}, node),
      h(
        ".lanes",
        {},
        lanes(held).map((lane) => h(".lane", {}, lane.map(draw))),
      ),
    ]);
    const axis = h(
      ".axis",
      {},
      TICKS.map((part) => h("span", {}, format.tick(start + part * span, span))),
    );
    fill(chart, h(".card.timeline", {}, h(""), axis, rows), rest(rows.length, nodes.length));
  };
}

/** Each bar goes in the first lane that is free when it starts. */
function lanes(bars) {
  const lanes = [];
  for (const bar of bars.toSorted((a, b) => a.start - b.start)) {
    const lane = lanes.find((lane) => (lane.at(-1).end ?? Infinity) <= bar.start);
    if (lane) lane.push(bar);
    else lanes.push([bar]);
  }
  return lanes;
}
