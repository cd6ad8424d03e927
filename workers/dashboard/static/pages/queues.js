// Each queue's quotas: used, borrowed and lent, now and over time.

import { useAnswer } from "../asking.js";
import { cut, drawn, html, joined, leftOut, legend, meter, note, section } from "../dom.js";
import * as format from "../format.js";
import { link, linkHere } from "../place.js";
import { heading } from "../search.js";
import { QuotaChart } from "./quota_chart.js";

const QUEUES_NAMED = 5;
const KINDS = Object.entries({ used: "own quota in use", borrowed: "borrowed", lent: "lent", limit: "quota" });

const nameOf = ({ resource, flavor }) => (flavor === "default" ? resource : `${resource} (${flavor})`);

export function Queues({ query }) {
  const answer = useAnswer("queues", query);
  const hasQuotas = answer.data?.queues.some((queue) => queue.quotas.length > 0);
  const history = useAnswer("quota_history", hasQuotas && query);
  const cards = ({ queues, total, loans }) => html`
    <div class="cards">
      ${loans.length > 0 && section("Borrowing", html`<ul class="loans">${loans.map(loan)}</ul>`)}
      ${history.error && drawn(history)}
      ${queues.map((queue) => card(queue, history.data))}
    </div>
    ${total ? leftOut(total - queues.length, "more queues are") : note("No queue matches.")}
  `;
  return html`
    <div class="tiles">${Object.entries(answer.data?.counts ?? {}).map(tile)}</div>
    ${heading("Queues", "queue, cohort or resource", legend(KINDS))} ${drawn(answer, cards)}
  `;
}

const tile = ([state, jobs]) =>
  html`<a class="tile ${state}" href=${link("jobs", { state })}><b>${format.count(jobs)}</b><span>${state}</span></a>`;

function loan({ cohort, borrowers, lenders, ...pool }) {
  const side = (queues) => {
    const largest = queues.toSorted((a, b) => b[1] - a[1]).slice(0, QUEUES_NAMED);
    const named = largest.map(([name, units]) => [
      cut(name, linkHere({ search: name })),
      ` ${format.amount(pool.resource, units)}`,
    ]);
    return [joined(named), queues.length > QUEUES_NAMED && ` and ${format.count(queues.length - QUEUES_NAMED)} more`];
  };
  return html`<li>
    <span><b>${nameOf(pool)}</b> in ${cut(cohort)}</span>
    <span><b class="borrows">borrowed by</b> ${side(borrowers)}</span>
    <span><b class="lends">lent by</b> ${lenders.length > 0 ? side(lenders) : "the cohort's own quota"}</span>
  </li>`;
}

const card = (queue, history) =>
  html`<section key=${queue.name} class="card queue">
    <div class="title">
      <h2>${cut(queue.name, link("jobs", { queue: queue.name }))}</h2>
      ${queue.cohort && cut(`cohort ${queue.cohort}`, null, "tag")}
      <span class="tag">${queue.strategy}</span>
      ${queue.inactive && html`<span class="pill failed">${queue.inactive}</span>`}
      <span class="aside">${format.count(queue.running)} running · ${format.count(queue.pending)} pending</span>
    </div>
    ${
      queue.quotas.length > 0
        ? html`<div class="quotas">${queue.quotas.map((use) => quota(queue, use, history))}</div>`
        : note("It has no limits, and has run nothing.")
    }
  </section>`;

function quota(queue, use, history) {
  const { resource, flavor, nominal, used, borrowed, lent } = use;
  const text = (units) => format.amount(resource, units);
  const parts = Object.entries(nominal === null ? {} : { used: used - borrowed, borrowed, lent });
  const key = JSON.stringify([queue.name, flavor, resource]);
  const series = history?.quotas.find((each) => JSON.stringify(each.key) === key);
  return html`<div key=${key} class="quota">
    <div class="figures">
      <b>${nameOf(use)}</b>${text(used)}${nominal === null ? " in use, no limit" : ` of ${text(nominal)} in use`}
      ${borrowed > 0 && html`<b class="aside borrows">borrows ${text(borrowed)}</b>`}
      ${lent > 0 && html`<b class="aside lends">lends ${text(lent)}</b>`}
    </div>
    ${meter(Math.max(nominal, used), parts)}
    <div class="chart" role="img" aria-label="Use of ${nameOf(use)} over time">
      ${series && html`<${QuotaChart} resource=${resource} series=${series} history=${history} />`}
    </div>
  </div>`;
}
