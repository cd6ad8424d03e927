// The list of jobs, newest first.

import { fill, h, note, pill, table } from "../dom.js";
import { count, duration, label } from "../format.js";
import { ask, link } from "../place.js";
import { heading, rest } from "../search.js";

export function jobs(main) {
  const [states, list] = [h("nav.states", { "aria-label": "States" }), h("")];
  main.append(heading("Jobs", "name, user, queue or command", states), list);

  return async (query, moment) => {
    const { jobs, total, page } = await ask("jobs", query);
    const choice = (state, text) =>
      h(
        "a",
        { href: link("jobs", { ...query, state }), "aria-current": (query.state ?? "") === state && "true" },
        text,
      );
    fill(
      states,
      choice("", "all"),
      Object.entries(moment.counts).map(([state, jobs]) => choice(state, `${state} ${count(jobs)}`)),
    );
    if (!jobs.length)
      return fill(list, note(query.search || query.state ? "No job matches." : "There are no jobs yet."));
    const rows = jobs.map((job) => [
      job.id,
      h("a.name", { href: link("job", { job: job.id }) }, label(job).slice(0, 200)),
      pill(job.state),
      job.queue,
      job.user,
      duration((job.ended_at ?? moment.time) - (job.started_at ?? job.submitted_at)),
      h("span.detail", {}, detail(job)),
    ]);
    const cut = total === null && jobs.length === page && note(`Only the newest ${page} matches are shown.`);
    const headers = ["Id", "Job", "State", "Queue.wide", "User.wide", "Time", "Detail.wide"];
    fill(list, h(".card.flush", {}, table(headers, rows)), cut || rest(jobs.length, total));
  };
}

export const progress = ({ total, succeeded, ...others }) =>
  [`${count(succeeded)} of ${count(total)} succeeded`]
    .concat(
      ["failed", "cancelled", "running"]
        .filter((state) => others[state])
        .map((state) => `${count(others[state])} ${state}`),
    )
    .join(", ");

function detail(job) {
  if (job.state === "pending") return job.waits?.text;
  if (job.tasks) return progress(job.tasks);
  if (job.state === "running") return job.nodes.length > 0 && `on ${job.nodes.slice(0, 8).join(", ")}`;
  return job.reason ?? (job.exit_code ? `exit code ${job.exit_code}` : "");
}
