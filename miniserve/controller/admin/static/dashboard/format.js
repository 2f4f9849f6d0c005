// Numbers, times and statuses as text.

const NONE = "–";
const MIB = 2 ** 20;

export function formatNumber(value) {
  if (value == null) return NONE;
  return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}

export function formatPercent(share) {
  return share == null ? NONE : `${formatNumber(100 * share)}%`;
}

export function formatDuration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 0.9995) return `${Number((seconds * 1000).toPrecision(3))} ms`;
  if (seconds < 1000) return `${Number(seconds.toPrecision(3))} s`;
  return `${formatNumber(seconds / 60)} min`;
}

export function formatBytes(bytes) {
  return bytes == null ? NONE : formatMebibytes(bytes / MIB);
}

export function formatMebibytes(size) {
  return size == null ? NONE : `${formatNumber(Math.round(size))} MiB`;
}

export function formatTime(epochSeconds) {
  return new Date(epochSeconds * 1000).toLocaleTimeString("en-GB");
}

/** Local time as "2027-01-31 09:41:07", which is how Swedish writes it. */
export function formatDateTime(epochSeconds) {
  return new Date(epochSeconds * 1000).toLocaleString("sv-SE");
}

/** "DEPLOY_FAILED" becomes "Deploy failed". */
export function formatStatus(status) {
  return status[0].toUpperCase() + status.slice(1).toLowerCase().replaceAll("_", " ");
}

export function countOf(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}
