// Reloads #content periodically, and shows a warning while that fails.

const REQUEST_TIMEOUT_MS = 30_000;
const getContent = () => document.getElementById("content");
const warning = document.getElementById("stale-warning");
const unreachableText = warning.textContent;
let renderedHtml = getContent().innerHTML;

async function fetchDocument() {
  const controller = new AbortController();
  const timer = setTimeout(() => controller.abort(), REQUEST_TIMEOUT_MS);
  try {
    const response = await fetch(location.href, { signal: controller.signal });
    return new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return null;
  } finally {
    clearTimeout(timer);
  }
}

function replaceContent(newContent) {
  // Replacing the content would discard the text that is being typed.
  if (getContent().querySelector("input:focus")) return;
  getContent().dataset.refreshIntervalS = newContent.dataset.refreshIntervalS;
  if (newContent.innerHTML === renderedHtml) return;
  renderedHtml = newContent.innerHTML;
  getContent().replaceWith(newContent);
}

async function reloadContent() {
  const newDocument = await fetchDocument();
  const newContent = newDocument?.getElementById("content");
  if (newContent) {
    replaceContent(newContent);
    warning.hidden = true;
  } else if (newDocument?.getElementById("login-form")) {
    // The session has ended, by a restart or a logout. The server redirects to the login page.
    warning.hidden = true;
    location.reload();
  } else {
    // An error page is an answer. Any other response is from a proxy that cannot reach the server.
    warning.textContent = newDocument?.getElementById("error-message")?.textContent ?? unreachableText;
    warning.hidden = false;
  }
}

async function refreshPage() {
  if (!document.hidden) await reloadContent();
  scheduleRefresh();
}

function scheduleRefresh() {
  const intervalS = Number(getContent().dataset.refreshIntervalS);
  if (intervalS) setTimeout(refreshPage, 1000 * intervalS);
}

scheduleRefresh();
