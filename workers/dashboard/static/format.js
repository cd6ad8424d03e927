// Numbers, amounts and times as people read them.

export const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 3 });

export const isSize = (resource) => /^(memory|ephemeral-storage|hugepages-)/.test(resource);

export function amount(resource, units) {
  if (!isSize(resource) || units < 1024) return count(units);
  const power = Math.floor(Math.log2(units) / 10);
  return `${Number((units / 1024 ** power).toPrecision(3))} ${"KMGTPE"[power - 1]}iB`;
}

export const amounts = (bundle) =>
  Object.entries(bundle)
    .map(([resource, units]) => `${amount(resource, units)} ${resource}`)
    .join(", ") || "nothing";

export function duration(seconds) {
  if (seconds < 10) return `${Number(Math.max(0, seconds).toFixed(2))}s`;
  const left = Math.round(seconds);
  const parts = [
    [left / 86400, "d"],
    [(left / 3600) % 24, "h"],
    [(left / 60) % 60, "m"],
    [left % 60, "s"],
  ];
  const largest = parts.findIndex(([number]) => number >= 1);
  const shown = parts.slice(largest, largest + 2).filter(([number]) => number >= 1);
  return shown.map(([number, unit]) => Math.floor(number) + unit).join(" ");
}

let zoneRules = [[0, 0, "UTC"]];

/** Write all times in this zone, which is the server's. A rule is its start, its offset in seconds, and its name. */
export function setZone(rules) {
  zoneRules = rules;
}

const ruleAt = (seconds) => zoneRules.findLast(([since]) => since <= seconds) ?? zoneRules[0];
const written = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");

/** As the commands write a time, and as `--at` reads it. */
export const moment = (seconds) => written(seconds + ruleAt(seconds)[1]);
export const clock = (seconds) => moment(seconds).slice(11);

/** The time of day, after the date unless that is the date of `now`. */
export const near = (seconds, now) =>
  moment(seconds).slice(moment(seconds).slice(0, 10) === moment(now).slice(0, 10) ? 11 : 0, 16);

export function zone(seconds) {
  const [, offset, name] = ruleAt(seconds);
  const fromUtc = `UTC${offset < 0 ? "−" : "+"}${written(Math.abs(offset)).slice(11, 16)}`;
  return name === "UTC" ? name : /^[A-Z]/i.test(name) ? `${name} (${fromUtc})` : fromUtc;
}

const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const STEPS = [
  ...[0.01, 0.02, 0.05, 0.1, 0.2, 0.5],
  ...[1, 2, 5, 10, 15, 30].flatMap((count) => [count, count * MINUTE]),
  ...[1, 2, 3, 6, 12].map((count) => count * HOUR),
  ...[1, 2, 7, 14, 28, 91, 364].map((count) => count * DAY),
].sort((a, b) => a - b);

/** Up to `most` round times for an axis. */
export function ticks(start, end, most) {
  const step = STEPS.find((each) => each * most >= end - start) ?? (end - start) / most;
  const offset = ruleAt(start)[1];
  const first = Math.ceil((start + offset) / step) * step - offset;
  return Array.from({ length: Math.floor((end - first) / step) + 1 }, (_, at) => first + at * step);
}

/** For an axis that spans this many seconds. */
export function tick(seconds, span) {
  if (span > DAY) return moment(seconds).slice(5, 16).replace(" 00:00", "");
  if (span < 10) return clock(seconds + 0.005).slice(3) + (seconds % 1).toFixed(2).slice(1);
  return clock(seconds).slice(0, span > 10 * MINUTE ? 5 : 8);
}

export const hours = (number) =>
  number.toLocaleString("en", number < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 1 });

export const plural = (number, thing) => `${count(number)} ${thing}${number === 1 ? "" : "s"}`;

const quoted = (word) => (/^[\w@%+=:,./{}-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
export const command = (job) => job.command?.map(quoted).join(" ");

export function label(job) {
  if (job.kind === "rq" && job.function) return `${job.name} (${job.function})`; // Its name is only its id in RQ.
  return job.name ?? command(job) ?? job.function ?? `(${job.kind})`;
}

export const progress = ({ total, succeeded, ...others }) =>
  [
    `${count(succeeded)} of ${count(total)} succeeded`,
    ...["failed", "cancelled", "running"]
      .filter((state) => others[state])
      .map((state) => `${count(others[state])} ${state}`),
  ].join(", ");
