// Asking the server, and keeping an answer up to date.

import { createContext } from "preact";
import { useContext, useLayoutEffect, useState } from "preact/hooks";
import { encoded } from "./place.js";

const TIMEOUT_MS = 60_000; // A first look at a long log can take many seconds.
const PAUSE_MS = 1000;
const TYPING_MS = 120; // A changed question waits this long, in case it changes again.

/** What is looked at: whether it is `live`, whether it `changes`, and its `health`. */
export const Subject = createContext({ health: { problems: [] } });

const token = new URLSearchParams(location.search).get("token");
const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
const next = (type) => new Promise((resume) => addEventListener(type, resume, { once: true, capture: true }));

/** Resolves to `{data}` or `{error}`. An error that is `final` would only come again. */
export async function ask(question, query = {}, { signal, timeoutMs = TIMEOUT_MS } = {}) {
  const timeout = AbortSignal.timeout(timeoutMs);
  try {
    const response = await fetch(`api/${question}?${encoded(query)}`, {
      headers: { Authorization: `Bearer ${token}` },
      signal: signal ? AbortSignal.any([signal, timeout]) : timeout,
    });
    if (response.ok) return { data: await response.json() };
    return { error: await response.text(), final: response.status === 400 };
  } catch {
    const what = timeout.aborted ? `hasn't answered for ${timeoutMs / 1000} s` : "doesn't answer";
    return { error: `The dashboard's server ${what}. Check that \`cohortq dashboard\` runs, and any tunnel to it.` };
  }
}

// While a button is down, no answer is drawn, so that what was pressed is still there when it is released.
let released = null;
addEventListener("pointerdown", (event) => {
  if (event.button || !event.target.closest?.("main") || event.target.closest("select")) return;
  released = Promise.race(["pointerup", "pointercancel", "contextmenu", "dragend"].map(next)).then(() => pause(0));
});

let unanswered = 0;

/** Whether any part of the page waits for its first answer to a question. */
export const isBusy = () => unanswered > 0;

function countUnanswered(change) {
  unanswered += change;
  document.querySelector("main")?.setAttribute("aria-busy", isBusy());
}

/**
 * The server's answer, as `{data}` or `{error}`. While the question is new, `loading` is set, and the rest is the
 * answer to the one before. An answer to a question that has changed meanwhile is dropped.
 *
 * It is asked again while the subject changes, or if `always`. What is slow to answer is asked less often, so that
 * watching never loads the cluster. With no `query`, nothing is asked.
 */
export function useAnswer(question, query, { pauseMs = PAUSE_MS, always = false } = {}) {
  const { changes, health } = useContext(Subject);
  const [answer, setAnswer] = useState({});
  const key = query ? `${question}?${encoded(query)}` : undefined;
  const [repeats, loading] = [changes || always, Boolean(key) && answer.key !== key];

  async function keepAsking(signal) {
    if (answer.key && loading) await pause(TYPING_MS);
    while (!signal.aborted) {
      const began = performance.now();
      const outcome = await ask(question, query, { signal });
      const tookMs = performance.now() - began;
      await released;
      if (signal.aborted) return;
      setAnswer({ key, ...outcome });
      if (!repeats && (outcome.data || outcome.final)) return;
      await pause(outcome.error ? PAUSE_MS : pauseMs + 3 * tookMs);
      while (document.hidden) await next("visibilitychange");
    }
  }

  useLayoutEffect(() => {
    const asking = new AbortController();
    if (key) keepAsking(asking.signal);
    return () => asking.abort();
  }, [key, repeats, Boolean(health.is_stale), Boolean(health.reading)]);

  useLayoutEffect(() => {
    countUnanswered(Number(loading));
    return () => countUnanswered(-Number(loading));
  }, [loading]);

  return key ? { ...answer, loading } : {};
}

const HEALTH_TIMEOUT_MS = 3000;

/** What `cohortq status` says is wrong, or that the dashboard's own server is away. It is at most 4 s old. */
export function useHealth() {
  const [health, setHealth] = useState({ problems: [], is_unknown: true });
  useLayoutEffect(() => {
    (async () => {
      for (;;) {
        const { data, error } = await ask("health", {}, { timeoutMs: HEALTH_TIMEOUT_MS });
        const found = data ?? { problems: [error], is_stale: true };
        setHealth((known) => (JSON.stringify(known) === JSON.stringify(found) ? known : found));
        await pause(PAUSE_MS);
      }
    })();
  }, []);
  return health;
}
