// Narrowing a page: the search box for loose words, and the exact filters. Both show what the address says.

import { useLayoutEffect, useRef } from "preact/hooks";
import { html } from "./dom.js";
import { endGesture, go, linkHere, place } from "./place.js";

export const heading = (title, searched, extras) =>
  html`<div class="heading">
    <h1>${title}</h1>
    ${extras}
    <input type="search" aria-label="Search ${title}" placeholder="Search by ${searched}" value=${place().search ?? ""}
      onInput=${({ target }) => go({ search: target.value }, "search")} onChange=${endGesture} />
  </div>`;

/** A box for each filter. `offered` has the values to suggest, by the filter's name. */
export const filters = (offered) =>
  html`<div class="filters">
    ${Object.entries(offered).map(([name, values]) => html`<${Filter} name=${name} values=${values} />`)}
  </div>`;

function Filter({ name, values }) {
  const [box, value] = [useRef(), place()[name] ?? ""];
  useLayoutEffect(() => {
    box.current.value = value; // Only when the address changes, so that a refresh leaves what is being typed.
  }, [value]);
  return html`<div class=${value ? "filter set" : "filter"}>
    <label>
      ${name}
      <input ref=${box} type="text" list="${name}-values" title=${value}
        placeholder=${name === "label" ? "key=value" : "any"} onChange=${({ target }) => go({ [name]: target.value })} />
    </label>
    <datalist id="${name}-values">
      ${[...new Set(values)]
        .filter(Boolean)
        .sort()
        .map((each) => html`<option value=${each} />`)}
    </datalist>
    ${value && html`<a href=${linkHere({ [name]: "" })} aria-label="Clear the ${name}">×</a>`}
  </div>`;
}

export const labelsOf = (work) => Object.entries(work.labels ?? {}).map(([key, value]) => `${key}=${value}`);

/** The filters of queue, user and label, which suggest those of the work that is shown. */
export const offeredBy = (works) => ({
  queue: works.map((work) => work.queue),
  user: works.map((work) => work.user),
  label: works.flatMap(labelsOf),
});
