// A job's runs, those that failed first, and the output of one of them.

import { useLayoutEffect, useRef } from "preact/hooks";
import { useAnswer } from "../asking.js";
import { cut, drawn, html, note, pill, section, table } from "../dom.js";
import * as format from "../format.js";
import { go, linkHere } from "../place.js";

const COLOURS = /\x1b\[[0-9;]*[mK]/g;

const runName = (run) => `${run.index}-${run.attempt}-${run.rank ?? 0}`;

/** `picked` names the run whose output is shown. Without it, that is an array's first row, or else the latest run. */
export function Runs({ job, query, picked }) {
  const answer = useAnswer("runs", query);
  const runs = answer.data?.runs.filter((run) => run.node) ?? [];
  const usual = job.tasks ? runs[0] : runs.toSorted((a, b) => b.attempt - a.attempt || a.rank - b.rank)[0];
  const shown = picked ?? (usual && runName(usual));
  return html`
    ${
      job.has_output &&
      shown &&
      section("Output", html`<${Output} key=${shown} query=${{ ...query, run: shown }} />`, picker(job, runs, shown))
    }
    ${section(
      "Runs",
      drawn(answer, (data) => runsTable(job, data)),
    )}
  `;
}

function picker(job, runs, shown) {
  const option = (name, isFailed) => {
    const [index, attempt, rank] = name.split("-");
    const words = [job.tasks && `task ${index}`, `attempt ${attempt}`, job.bundles.length > 1 && `rank ${rank}`];
    const text = [...words, isFailed && "failed"].filter(Boolean).join(", ");
    return html`<option key=${name} value=${name}>${text}</option>`;
  };
  const options = runs.map((run) => option(runName(run), run.failed));
  if (!runs.some((run) => runName(run) === shown)) options.push(option(shown));
  const pick = ({ target }) => go({ run: target.value });
  return options.length > 1 && html`<select aria-label="Run" value=${shown} onChange=${pick}>${options}</select>`;
}

function runsTable(job, { runs, total, now }) {
  const end = (run) =>
    run.ending ?? (run.exit_code === null || run.exit_code === undefined ? "ended" : `exit code ${run.exit_code}`);
  const rows = runs.map((run) => [
    `${runName(run)} ${run.grant}`,
    job.tasks ? html`<a href=${linkHere({ task: run.index, run: "" })}>task ${run.index}</a>` : `task ${run.index}`,
    run.attempt,
    run.rank,
    cut(run.node),
    run.devices?.join(", "),
    format.moment(run.started_at),
    format.duration((run.ended_at ?? now) - run.started_at),
    run.ended_at === undefined ? pill("running") : run.failed ? pill("failed", end(run)) : end(run),
  ]);
  const columns = {
    Task: "",
    Attempt: "named",
    Rank: "named",
    Node: "",
    GPUs: "named",
    Started: "",
    Time: "",
    End: "",
  };
  const others =
    total > runs.length &&
    note(`${format.plural(total - runs.length, "more run")} not shown. Open a task to see its own.`);
  return [table(columns, rows), others];
}

/** Output is always shown as it is now, so it is followed even on a page of the past. */
function Output({ query }) {
  const streams = ({ stdout, stderr }) =>
    stdout || stderr
      ? Object.entries({ stdout, stderr }).map(([name, text]) => html`<${Stream} name=${name} text=${text} />`)
      : note("It has written nothing.");
  return drawn(useAnswer("output", query, { always: true }), streams);
}

/** It keeps to the end of the text unless it was scrolled away from there, and stands still while text is selected. */
function Stream({ name, text }) {
  const [pane, shown, selection] = [useRef(), useRef(), getSelection()];
  const isSelected = pane.current && !selection.isCollapsed && selection.containsNode(pane.current, true);
  if (!isSelected) shown.current = text;
  const atEnd = !pane.current || pane.current.scrollTop + pane.current.clientHeight >= pane.current.scrollHeight - 8;
  useLayoutEffect(() => {
    if (atEnd) pane.current.scrollTop = pane.current.scrollHeight;
  }, [shown.current]);
  return html`<div class="stream" hidden=${!text}>
    <h3>${name}${isSelected && " (paused while you select)"}</h3>
    <pre ref=${pane} class=${name} tabindex="0" aria-label=${name}>${asInTerminal(shown.current)}</pre>
  </div>`;
}

/** A carriage return starts the line again, which is how progress bars are drawn. Colours are left out. */
function asInTerminal(text) {
  const lines = text.replace(COLOURS, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}
