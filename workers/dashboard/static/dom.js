// The parts that pages are built from. Text only ever becomes text nodes, so nothing that a user wrote is markup.

import htm from "htm";
import { h } from "preact";
import * as format from "./format.js";
import { link } from "./place.js";

const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const LONGEST_TITLE = 2000;

/** The text with its control characters spelt out, as the terminal commands do. */
export function inert(text) {
  return text.replace(CONTROLS, (control) => {
    const code = control.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

const inertChild = (child) =>
  Array.isArray(child) ? child.map(inertChild) : typeof child === "string" ? inert(child) : child;

/** A template of Preact's elements, in which all text is inert. */
export const html = htm.bind((type, props, ...children) =>
  h(type, typeof props?.title === "string" ? { ...props, title: inert(props.title) } : props, ...inertChild(children)),
);

export const pill = (state, text = state) => html`<span class="pill ${state}">${text}</span>`;
export const note = (text) => html`<p class="note">${text}</p>`;
export const joined = (parts, between = ", ") => parts.map((part, at) => [at > 0 && between, part]);

/** A name that is cut to the room that it has, and is whole on hover. With `href`, it is a link. */
export function cut(text, href, kind = "") {
  const [tag, whole] = [href ? "a" : "span", text?.slice(0, LONGEST_TITLE)];
  return text && html`<${tag} class="cut ${kind}" href=${href} title=${whole}>${whole}<//>`;
}

export const jobLink = (job, text = `job ${job}`) => html`<a href=${link("job", { job })}>${text}</a>`;

/** Say how much of a list is cut off, if any is. */
export const leftOut = (count, what = "more") =>
  count > 0 && note(`${format.count(count)} ${what} not shown. Search to narrow the list.`);

/** Draw an answer of `useAnswer`. An error takes the place of any earlier data. */
export function drawn({ data, error, loading }, draw) {
  const content = error ? html`<p class="failure" role="alert">${error}</p>` : data ? draw(data) : note("Loading…");
  return html`<div class=${loading ? "answer loading" : "answer"}>${content}</div>`;
}

export const section = (title, content, aside) =>
  html`<section class="card" aria-label=${title}>
    <div class="title"><h2>${title}</h2>${aside}</div>
    ${content}
  </section>`;

/**
 * `columns` has each column's class by its title, and a row is its key and then its cells. On a narrow screen a row
 * wraps, and the cells of the class `named` show their titles.
 */
export function table(columns, rows) {
  const entries = Object.entries(columns);
  const cell = (content, at) => html`<td class=${entries[at][1]} data-title=${entries[at][0]}>${content}</td>`;
  return html`<table>
    <thead>
      <tr>${entries.map(([title, kind]) => html`<th scope="col" class=${kind}>${title}</th>`)}</tr>
    </thead>
    <tbody>${rows.map(([key, ...cells]) => html`<tr key=${key}>${cells.map(cell)}</tr>`)}</tbody>
  </table>`;
}

/** A bar of `[class, amount]` parts, out of a whole. The figures stand beside it, so it is only for the eye. */
export function meter(whole, parts) {
  const part = ([kind, amount]) => html`<span class=${kind} style=${{ width: `${(100 * amount) / whole}%` }} />`;
  return html`<div class="meter" aria-hidden="true">${parts.filter(([, amount]) => amount > 0).map(part)}</div>`;
}

export const legend = (items) =>
  html`<div class="legend">${items.map(([kind, text]) => html`<span><i class=${kind} />${cut(text)}</span>`)}</div>`;

/** Links of which one is chosen, each as its text, its address, and whether it is that one. */
export const choices = (name, links) =>
  html`<nav class="choices" aria-label=${name}>
    ${links.map(([text, href, chosen]) => html`<a href=${href} aria-current=${chosen ? "true" : null}>${text}</a>`)}
  </nav>`;
