// The exceptions of handlers, in groups by deployment and by where they were raised.
//
// A new group goes at the end. While one is open, its traceback does not change and no group is
// removed, so what the user reads stays where it is.

import { link, requestLink } from "./addresses.js";
import { read } from "./api.js";
import { html, openKeys } from "./dom.js";
import { formatDateTime, formatNumber } from "./format.js";
import { note, panel, pending } from "./parts.js";

// After a restart, the new controller's empty list can arrive before its status does.
const LINGER_MS = 5000;

/** The groups that were last drawn, by their keys. They outlive a restart of the controller. */
let shown = { selection: null, groups: new Map() };

export function errorsPanel(status, selection) {
  const answer = read("error-groups", selection);
  const startTime = status.controller_info.start_time_s;
  const groups = mergeGroups(JSON.stringify(selection), answer.value ?? [], startTime);
  const since = `since the controller started, at ${formatDateTime(startTime)}`;
  const entries = [...groups].map(([key, group]) => groupEntry(key, group, startTime));
  const placeholder = pending(answer) ?? note(`No handler has raised ${since}.`);
  return panel("errors", "Exceptions", entries.length > 0 ? entries : placeholder);
}

function mergeGroups(selection, latest, startTime) {
  const earlier = shown.selection === selection ? shown.groups : new Map();
  const open = openKeys("errors");
  const isKept = ([, group]) =>
    open.size > 0 || group.first_time < startTime || performance.now() - group.seenAt < LINGER_MS;
  const groups = new Map([...earlier].filter(isKept));
  for (const group of latest) {
    const key = JSON.stringify([
      group.app,
      group.deployment,
      group.type,
      group.place,
      group.first_time,
    ]);
    const example = open.has(key) ? earlier.get(key).example : group;
    groups.set(key, { ...group, example, seenAt: performance.now() });
  }
  shown = { selection, groups };
  return groups;
}

function groupEntry(key, group, startTime) {
  const { app, deployment, example } = group;
  const period = group.first_time < startTime ? ", before the controller restarted" : "";
  const summary = html(
    "summary",
    html("strong", `${formatNumber(group.count)} × `),
    html("span.bad", example.title),
    html("span.line.muted.small", `${app} / ${deployment} at ${group.place || "an unknown place"}`),
    html("span.line.muted.small", `last at ${formatDateTime(group.last_time)}${period}`),
  );
  const requests = example.request_ids.toReversed().filter(Boolean);
  return html(
    "details.entry",
    { "data-key": key },
    summary,
    html("pre", example.traceback),
    html(
      "p.small",
      `First at ${formatDateTime(group.first_time)}. This one is from `,
      link(app, deployment, example.replica_id),
      ".",
    ),
    html("p.row.small", "Recent requests:", [...new Set(requests)].map(requestLink)),
  );
}
