// The header: the pages, the moment that they show, and what is wrong with the cluster.

import { useContext, useLayoutEffect, useState } from "preact/hooks";
import { ask, isBusy, Subject, useAnswer } from "./asking.js";
import { cut, html } from "./dom.js";
import * as format from "./format.js";
import { atTime, endGesture, go, link } from "./place.js";

const TABS = ["Queues", "Nodes", "Timeline", "Jobs", "Usage"];
const SLIDER_STEPS = 1000;

const stillReading = (seq) => `The export is still being read. So far, it ends at event ${format.count(seq)}.`;

export function Header({ name, page, at }) {
  const { live, health } = useContext(Subject);
  const moment = useAnswer("moment", { at }, { always: live });
  const [refusal, setRefusal] = useState(); // Of a typed moment.
  useLayoutEffect(() => setRefusal(), [location.hash]);

  async function goToTyped({ key, target }) {
    if (key !== "Enter") return;
    const from = location.hash;
    const { data, error } = await ask("moment", { at: target.value.trim() });
    if (from !== location.hash) return;
    setRefusal(error);
    if (error) return;
    target.value = "";
    go({ at: data.at });
  }

  const tab = (title) => {
    const isShown = title.toLowerCase() === (page === "job" ? "jobs" : page);
    return html`<a href=${link(title.toLowerCase())} aria-current=${isShown ? "page" : null}>${title}</a>`;
  };
  const zone = format.zone(moment.data?.now ?? Date.now() / 1000);
  return html`<header class=${at ? "past" : ""}>
    <div class="bar">
      <div class="brand"><img src="static/icon.svg" alt="" width="22" height="22" />cohortq ${cut(name)}</div>
      <nav aria-label="Pages">${TABS.map(tab)}</nav>
    </div>
    <div class="bar travel">
      <${Latest} live=${live} health=${health} at=${at} />
      <${Slider} moment=${moment} at=${at} />
      <input id="when" type="text" aria-label="Go to a time or an event" title="A time in ${zone}, or an event's number"
        placeholder="03:10, 2h ago" onKeyDown=${goToTyped} />
    </div>
    <div class="notices">
      <div id="problems" role="status" class=${health.is_stale ? "failure" : "warning"}>
        ${health.problems.map((problem) => html`<p>${problem}</p>`)}
        ${health.reading > 0 && html`<p>${stillReading(health.reading)}</p>`}
      </div>
      ${refusal && html`<p class="failure" role="alert">${refusal}</p>`}
    </div>
  </header>`;
}

/** The button that leaves the past. It is green only while the page is known to be up to date. */
function Latest({ live, health, at }) {
  const hasWarning = health.problems.length > 0 || health.reading > 0;
  const tone = health.is_stale
    ? "failed"
    : at || health.is_unknown
      ? "cancelled"
      : hasWarning
        ? "pending"
        : "succeeded";
  const text = !live ? "End" : health.is_stale ? "Not live" : "Live";
  return html`<button id="latest" type="button" class=${tone} aria-pressed=${!at} onClick=${() => go({ at: "" })}>
    ${text}
  </button>`;
}

/** It goes by time. During a drag, the pages follow as fast as they are answered. */
function Slider({ moment, at }) {
  const [dragged, setDragged] = useState(null);
  const { first = 0, last = 0, seq, now } = moment.data ?? {};
  const timeOf = (step) => first + ((last - first) * step) / SLIDER_STEPS;
  const move = (step) => go({ at: step === SLIDER_STEPS ? "" : atTime(timeOf(step)) }, "slider");

  function drag({ target }) {
    setDragged(target.valueAsNumber);
    if (!isBusy()) move(target.valueAsNumber);
  }

  function drop({ target }) {
    move(target.valueAsNumber);
    endGesture();
    setDragged(null);
  }

  const shown = at?.startsWith("@") ? Number(at.slice(1)) : now;
  const step =
    dragged ?? (at && last > first ? Math.round((SLIDER_STEPS * (shown - first)) / (last - first)) : SLIDER_STEPS);
  const written = (seconds) => `${format.moment(seconds)} ${format.zone(seconds)}`;
  let caption = moment.data ? (seq ? `${written(now)} · event ${format.count(seq)}` : "No events") : "";
  if (dragged !== null) caption = written(timeOf(dragged));
  return html`
    <input id="slider" type="range" aria-label="Moment in the log" aria-valuetext=${caption} min="0" max=${SLIDER_STEPS}
      value=${step} disabled=${!moment.data} onInput=${drag} onChange=${drop} onBlur=${() => setDragged(null)} />
    <span id="moment">${caption}</span>
  `;
}
