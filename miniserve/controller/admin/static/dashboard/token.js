// The instance's token. It is kept only as long as a tab of the dashboard is open.

const tabs = new BroadcastChannel("token");

export function getToken() {
  return sessionStorage.token ?? "";
}

export function setToken(token) {
  sessionStorage.token = token.trim();
}

/** Move a token out of the address bar, where it could be shared. Return whether there was one. */
export function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return false;
  setToken(new URLSearchParams(location.hash.slice(1)).get("token"));
  history.replaceState(null, "", "#/");
  return true;
}

/** A link may open in a new tab. That tab gets the token from another tab of the same origin. */
export function askOtherTabs(onToken) {
  tabs.onmessage = ({ data }) => {
    if (data.isQuestion && getToken()) tabs.postMessage({ token: getToken() });
    if (data.token && !getToken()) onToken(data.token);
  };
  if (!getToken()) tabs.postMessage({ isQuestion: true });
}
