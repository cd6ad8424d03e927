// Each queue's quotas: used, borrowed and lent, now and over time.

import { fill, h, legend, meter, note } from "../dom.js";
import * as format from "../format.js";
import { adjust, ask, link } from "../place.js";
import { heading, rest } from "../search.js";

const CHART_HEIGHT = 130;
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const keyOf = (...names) => JSON.stringify(names);

export function queues(main) {
  const [tiles, cards, footer] = [h(".tiles"), h(".cards"), h("")];
  const kinds = legend(["used", "own quota in use"], ["borrowed", "borrowed"], ["lent", "lent"], ["limit", "quota"]);
  main.append(tiles, heading("Queues", "queue or cohort", kinds), cards, footer);
  const slots = new Map(); // By queue, flavor and resource. A chart outlives updates, so its cursor does too.
  let layout = "";

  return async (query, moment) => {
    const { queues, total } = await ask("queues", query);
    fill(
      tiles,
      Object.entries(moment.counts).map(([state, jobs]) => tile(state, jobs)),
    );
    const wanted = JSON.stringify(
      queues.map(({ name, quotas }) => [name, quotas.map((use) => use.flavor + use.resource)]),
    );
    if (wanted !== layout) {
      layout = wanted;
      for (const slot of slots.values()) slot.close();
      slots.clear();
      cards.replaceChildren(...queues.map((queue) => card(queue, slots)));
    }
    queues.forEach((queue, at) => {
      fill(cards.children[at].firstChild, title(queue));
      for (const use of queue.quotas) slots.get(keyOf(queue.name, use.flavor, use.resource)).show(use);
    });
    fill(footer, total ? rest(queues.length, total) : note("No queue matches."));
    if (!slots.size) return;
    const { times, quotas } = await ask("usage", query);
    for (const quota of quotas) slots.get(keyOf(...quota.key))?.plot(times, quota, moment.time);
  };
}

const tile = (state, jobs) =>
  h(`a.tile.${state}`, { href: link("jobs", { state }) }, h("b", {}, format.count(jobs)), h("span", {}, state));

function card(queue, slots) {
  const quotas = queue.quotas.map((use) => {
    const slot = new Slot();
    slots.set(keyOf(queue.name, use.flavor, use.resource), slot);
    return slot.element;
  });
  return h(
    "section.card.queue",
    {},
    h(".title"),
    quotas.length ? h(".quotas", {}, quotas) : note("It has no limits, and has run nothing."),
  );
}

const title = (queue) => [
  h("h2", {}, h("a", { href: link("jobs", { search: queue.name }) }, queue.name)),
  queue.cohort && h("span.tag", {}, `cohort ${queue.cohort}`),
  h("span.tag", {}, queue.strategy),
  queue.inactive && h("span.pill.failed", {}, queue.inactive),
  h("span.aside", {}, `${format.count(queue.running)} running · ${format.count(queue.pending)} pending`),
];

/** One quota's figures, bar and chart. */
class Slot {
  figures = h("");
  frame = h(".chart", { role: "img" });
  element = h(".quota", {}, this.figures, this.frame);
  resizing = new ResizeObserver(() => this.chart?.setSize(this.size()));

  size = () => ({ width: this.frame.clientWidth, height: CHART_HEIGHT });

  show(use) {
    this.use = use;
    const { resource, flavor, nominal, used, borrowed, lent } = use;
    const text = (units) => format.amount(resource, units);
    const name = flavor === "default" ? resource : `${resource} (${flavor})`;
    this.frame.ariaLabel = `Use of ${name} over time`;
    const parts = [
      ["used", used - borrowed],
      ["borrowed", borrowed],
      ["lent", lent],
    ];
    const loan = borrowed
      ? h("b.borrows", {}, `borrows ${text(borrowed)}`)
      : lent > 0 && h("b.lends", {}, `lends ${text(lent)}`);
    const limit = nominal === null ? ", no limit" : ` of ${text(nominal)}`;
    const figures = h(".figures", {}, h("b", {}, name), text(used) + limit, loan);
    fill(this.figures, figures, meter(Math.max(nominal, used), nominal === null ? [] : parts));
  }

  plot(times, { used, borrowed, lent, nominal }, until) {
    const held = (values) => [...values, values.at(-1)];
    // Areas are stacked by drawing the taller first.
    const stacked = [used.map((units, at) => units + lent[at]), used, used.map((units, at) => units - borrowed[at])];
    const end = Math.max(until, times.at(-1) + 0.001, times[0] + 0.1);
    const data = [[...times, end], ...stacked.map(held), held(nominal)];
    if (!this.chart) {
      this.chart = new uPlot(this.options(), data, this.frame);
      this.chart.over.addEventListener("click", () => this.travel());
      this.resizing.observe(this.frame);
    }
    this.chart.setData(data);
  }

  travel() {
    adjust({ at: new Date(this.chart.posToVal(this.chart.cursor.left, "x") * 1000).toISOString() });
  }

  options() {
    const { resource } = this.use;
    const steps = uPlot.paths.stepped({ align: 1 });
    const area = (kind) => ({ fill: () => colour(kind), width: 0, paths: steps, points: { show: false } });
    const axis = {
      stroke: () => colour("faint"),
      font: "11px system-ui",
      ticks: { show: false },
      grid: { show: false },
    };
    const span = (chart) => chart.scales.x.max - chart.scales.x.min;
    const binary = format.isSize(resource) ? { incrs: Array.from({ length: 62 }, (_, power) => 2 ** power) } : {};
    return {
      ...this.size(),
      padding: [8, 22, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      scales: { x: { time: true }, y: { range: (_, low, high) => [0, high || 1] } },
      series: [
        {},
        area("lent"),
        area("borrowed"),
        area("used"),
        { stroke: () => colour("text"), dash: [4, 4], paths: steps, points: { show: false } },
      ],
      axes: [
        { ...axis, size: 24, space: 80, values: (chart, ticks) => ticks.map((at) => format.tick(at, span(chart))) },
        {
          ...axis,
          ...binary,
          size: format.isSize(resource) ? 56 : 36,
          space: 24,
          grid: { stroke: () => colour("line"), width: 1 },
          values: (_, ticks) => ticks.map((units) => format.amount(resource, units)),
        },
      ],
    };
  }

  close() {
    this.resizing.disconnect();
    this.chart?.destroy();
  }
}
