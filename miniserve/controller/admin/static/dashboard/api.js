// The admin API. `read` answers from a cache at once, and refreshes what the page shows.

import { getToken } from "./token.js";

const REFRESH_MS = 1000;
const CHECK_INTERVAL_MS = 200;
const READ_TIMEOUT_MS = 4000;
const CHANGE_TIMEOUT_MS = 60_000;
// Answers that arrive within this time are drawn together.
const COALESCE_MS = 20;

/** What the page shows, by URL. */
const entries = new Map();
let listener = () => {};
let isRedrawPending = false;

export function onChange(draw) {
  listener = draw;
}

export function redraw() {
  if (isRedrawPending) return;
  isRedrawPending = true;
  setTimeout(() => {
    isRedrawPending = false;
    listener();
  }, COALESCE_MS);
}

/**
 * The latest answer of a route, as `{value, error, answerTime, refresh}`.
 *
 * There is no `value` until the first answer, and it stays if a later request fails.
 * With `once`, only `refresh()` asks again.
 */
export function read(path, query = {}, { once = false, timeoutMs = READ_TIMEOUT_MS } = {}) {
  const url = `${path}?${new URLSearchParams(query)}`;
  if (!entries.has(url)) {
    const created = { url, once, timeoutMs, refresh: () => refresh(created) };
    entries.set(url, created);
    refresh(created);
  }
  const entry = entries.get(url);
  entry.isRead = true;
  return entry;
}

/** Call this after each drawing. It stops refreshing what that drawing did not read. */
export function forgetUnread() {
  for (const entry of entries.values()) {
    if (!entry.isRead) entries.delete(entry.url);
    entry.isRead = false;
  }
}

export function forgetAll() {
  entries.clear();
}

/** POST to a route. Each part of its path is a name, which may have any character. */
export function change(pathParts, body) {
  return request(pathParts.map(encodeURIComponent).join("/"), CHANGE_TIMEOUT_MS, {
    method: "POST",
    body: JSON.stringify(body),
  });
}

async function refresh(entry) {
  if (entry.isLoading) return;
  entry.isLoading = true;
  try {
    entry.value = await request(entry.url, entry.timeoutMs);
    entry.answerTime = Date.now() / 1000;
    entry.error = null;
  } catch (error) {
    entry.error = error;
  }
  entry.isLoading = false;
  entry.dueAt = performance.now() + REFRESH_MS;
  redraw();
}

/** A refusal is thrown as an Error that has the HTTP `status`. */
async function request(url, timeoutMs, options = {}) {
  // `fetch` throws on a header with other characters, as it does when the network is down.
  if (!/^[ -~]+$/.test(getToken())) throw refusal(401, "The token is wrong.");
  const response = await fetch(`api/serve/${url}`, {
    headers: { authorization: `Bearer ${getToken()}`, "content-type": "application/json" },
    signal: AbortSignal.timeout(timeoutMs),
    ...options,
  });
  if (!response.ok) throw refusal(response.status, await response.text());
  return response.json();
}

function refusal(status, message) {
  return Object.assign(new Error(message), { status });
}

function refreshDueEntries() {
  if (document.hidden) return;
  for (const entry of entries.values()) {
    const isLocked = entry.error?.status === 401;
    if (!entry.once && !isLocked && performance.now() >= entry.dueAt) refresh(entry);
  }
}

setInterval(refreshDueEntries, CHECK_INTERVAL_MS);
