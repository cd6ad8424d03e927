// One quota's use over time, drawn by uPlot. A click goes to that moment.

import { useLayoutEffect, useRef } from "preact/hooks";
import { html } from "../dom.js";
import * as format from "../format.js";
import { atTime, go } from "../place.js";

const HEIGHT_PX = 130;
const TICK_PX = 90;
const DARK = matchMedia("(prefers-color-scheme: dark)");

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

export function QuotaChart({ resource, series, history: { times, now } }) {
  const [frame, chart] = [useRef(), useRef()];

  useLayoutEffect(() => {
    const size = () => ({ width: frame.current.clientWidth, height: HEIGHT_PX });
    const plot = (chart.current = new uPlot({ ...size(), ...options(resource) }, [[]], frame.current));
    const fit = () => plot.setSize(size());
    const resizing = new ResizeObserver(fit);
    resizing.observe(frame.current);
    DARK.addEventListener("change", fit);
    plot.over.addEventListener("click", ({ offsetX }) => go({ at: atTime(plot.posToVal(offsetX, "x")) }));
    return () => {
      resizing.disconnect();
      DARK.removeEventListener("change", fit);
      plot.destroy();
    };
  }, []);

  useLayoutEffect(() => {
    const { used, borrowed, lent, nominal } = series;
    const held = (values) => [...values, values.at(-1)];
    // Areas are stacked by drawing the taller first.
    const stacked = [used.map((units, at) => units + lent[at]), used, used.map((units, at) => units - borrowed[at])];
    const end = Math.max(now, times.at(-1) + 0.001, times[0] + 0.1);
    chart.current.setData([[...times, end], ...stacked.map(held), held(nominal)]);
  }, [series]);

  return html`<div ref=${frame} />`;
}

function options(resource) {
  const steps = uPlot.paths.stepped({ align: 1 });
  const area = (kind) => ({ fill: () => colour(kind), width: 0, paths: steps, points: { show: false } });
  const axis = { stroke: () => colour("faint"), font: "11px system-ui", ticks: { show: false }, grid: { show: false } };
  const binary = format.isSize(resource) ? { incrs: Array.from({ length: 62 }, (_, power) => 2 ** power) } : {};
  return {
    padding: [8, 22, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: { x: { time: false }, y: { range: (_, low, high) => [0, high || 1] } },
    series: [
      {},
      ...["lent", "borrowed", "used"].map(area),
      { stroke: () => colour("text"), dash: [4, 4], paths: steps, points: { show: false } },
    ],
    axes: [
      {
        ...axis,
        size: 24,
        splits: (plot, _, start, end) => format.ticks(start, end, plot.width / TICK_PX),
        values: ({ scales: { x } }, ticks) => ticks.map((at) => format.tick(at, x.max - x.min)),
      },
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
