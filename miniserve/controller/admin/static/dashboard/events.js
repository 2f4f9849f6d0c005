// The list of events.

import { link } from "./addresses.js";
import { read } from "./api.js";
import { html } from "./dom.js";
import { dateTime, note, panel } from "./parts.js";

const FETCHED_EVENTS = 1000;

export function readEvents() {
  return read("events", { limit: FETCHED_EVENTS }).value ?? [];
}

/** Those of the selected `app` and `deployment`, with those that concern everything above them. */
export function eventsOf({ app, deployment }) {
  const matches = (wanted, actual) => wanted === undefined || actual === null || actual === wanted;
  return readEvents().filter((one) => matches(app, one.app) && matches(deployment, one.deployment));
}

export function eventsPanel(selection, limit) {
  const rows = eventsOf(selection).slice(-limit).reverse().map(eventRow);
  return panel(
    "events",
    "Latest events",
    rows.length > 0 ? html("ol.events", rows) : note("None yet."),
  );
}

function eventRow({ id, time, kind, app, deployment, message }) {
  const subject =
    app === null ? "cluster" : [link(app), deployment && [" / ", link(app, deployment)]];
  return html(
    "li",
    { "data-key": id },
    dateTime(time),
    html(`span.dot.${kind}-event`, { title: kind }),
    html("span", html("span.muted", subject), ` ${message}`),
  );
}
