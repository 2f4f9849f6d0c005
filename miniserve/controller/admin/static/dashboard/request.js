// One request's page: its log lines from every replica, and its steps if it was among the slowest.

import { addressOf } from "./addresses.js";
import { read } from "./api.js";
import { html } from "./dom.js";
import { logView } from "./logs.js";
import { pageTitle, panel } from "./parts.js";
import { stepTable } from "./slowest.js";

const MAX_LINES = 1000;
// The controller waits 25 s for the nodes to search their logs.
const SEARCH_TIMEOUT_MS = 30_000;

export function requestPage(id) {
  const options = { once: true, timeoutMs: SEARCH_TIMEOUT_MS };
  const lines = read("logs", { request: id, limit: MAX_LINES }, options);
  const [timed] = read("slowest", { request: id }, options).value ?? [];
  const ifEmpty = `No kept log line has the request id ${id}.`;
  return [
    pageTitle([`Request ${id}`]),
    timed && panel("steps", "Steps", stepTable(timed)),
    panel("log", "Log", logView(lines, { showsProcess: true, ifEmpty })),
  ];
}

export function requestSearch() {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = addressOf("requests", event.target.elements.request.value.trim());
  };
  const field = { name: "request", required: "", "aria-label": "Request id" };
  return html(
    "form.row.end",
    { role: "search", onsubmit },
    html("input", field),
    html("button", "Find id"),
  );
}
