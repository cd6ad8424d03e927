// An axis of time, and the ways to zoom it. The range is in the address, as `from` and `to`.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { choices, html } from "../dom.js";
import * as format from "../format.js";
import { go, linkHere, place } from "../place.js";

const TICK_PX = 84;
const SHORTEST_S = 0.05;
const SHORTEST_DRAG_PX = 6;

/** A range of time, and where a time is in it. */
export class Range {
  constructor(start, end) {
    [this.start, this.span] = [start, Math.max(end - start, SHORTEST_S)];
    this.end = start + this.span;
  }

  /** The style of a box from one time to another, cut to the range. */
  box(from, to) {
    const share = (seconds) => (100 * (Math.min(Math.max(seconds, this.start), this.end) - this.start)) / this.span;
    return { left: `${share(from)}%`, width: `${share(to) - share(from)}%` };
  }

  overlaps = (from, to) => from <= this.end && to >= this.start;

  /** The part between two shares of it, which may be outside it, as an address has it. */
  part = (from, to) => ({
    from: (this.start + from * this.span).toFixed(3),
    to: (this.start + to * this.span).toFixed(3),
  });
}

export const zoomButtons = (range) =>
  choices("Zoom", [
    ["Earlier", linkHere(range.part(-0.5, 0.5))],
    ["Zoom out", linkHere(range.part(-0.5, 1.5))],
    ["Zoom in", linkHere(range.part(0.25, 0.75))],
    ["Later", linkHere(range.part(0.5, 1.5))],
    ["Fit", linkHere({ from: "", to: "" }), !place().from],
  ]);

/** With `zooms`, a drag along it zooms to that part. */
export function TimeAxis({ range, zooms }) {
  const axis = useRef();
  const [width, setWidth] = useState(0);
  const [drag, setDrag] = useState(null); // Where it began and where it is, in pixels.
  useLayoutEffect(() => {
    const resizing = new ResizeObserver(([{ contentRect }]) => setWidth(contentRect.width));
    resizing.observe(axis.current);
    return () => resizing.disconnect();
  }, []);

  const x = (event) => event.clientX - axis.current.getBoundingClientRect().left;
  const [left, right] = drag?.toSorted((a, b) => a - b) ?? [];
  const dragging = {
    title: "Drag to zoom",
    onPointerDown(event) {
      axis.current.setPointerCapture(event.pointerId);
      setDrag([x(event), x(event)]);
    },
    onPointerMove: (event) => drag && setDrag([drag[0], x(event)]),
    onLostPointerCapture() {
      if (right - left >= SHORTEST_DRAG_PX) go(range.part(left / width, right / width));
      setDrag(null);
    },
  };
  const lastWithRoom = range.end - (range.span * TICK_PX) / (2 * width);
  const ticks = width > 0 ? format.ticks(range.start, lastWithRoom, Math.max(3, width / TICK_PX)) : [];
  return html`<div ref=${axis} class=${zooms ? "axis zooms" : "axis"} ...${zooms && dragging}>
    ${ticks.map((at) => html`<span style=${{ left: range.box(at, at).left }}>${format.tick(at, range.span)}</span>`)}
    ${drag && html`<i style=${{ left: `${left}px`, width: `${right - left}px` }} />`}
  </div>`;
}
