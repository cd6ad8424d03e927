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

// Swedish writes local dates and times as ISO 8601 does, which `--at` reads.
export const moment = (seconds) => new Date(seconds * 1000).toLocaleString("sv");
export const clock = (seconds) => moment(seconds).slice(11);

/** For an axis that spans this many seconds. */
export function tick(seconds, span) {
  if (span > 86400) return moment(seconds).slice(5, 16);
  if (span < 5) return clock(seconds).slice(3) + (seconds % 1).toFixed(2).slice(1);
  return clock(seconds).slice(0, span > 600 ? 5 : 8);
}

const quoted = (word) => (/^[\w@%+=:,./{}-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
export const command = (job) => job.command?.map(quoted).join(" ");
export const label = (job) => job.name ?? command(job) ?? job.function ?? `(${job.kind})`;
