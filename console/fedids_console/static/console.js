// Live updates, keyboard shortcuts and note drafts. Every page also works without them.

const POLL_MS = 2000;
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];

async function refreshPage() {
  const response = await fetch(document.body.dataset.poll);
  if (!response.ok) throw new Error(response.statusText);
  const latest = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const region of selectAll("[data-live]")) {
    const update = latest.getElementById(region.id);
    // A list with selected cases keeps the revisions that the analyst saw.
    if (!update || update.isEqualNode(region) || region.querySelector(":checked")) continue;
    const focusedUrl = region.contains(document.activeElement) && document.activeElement.href;
    region.replaceWith(update);
    selectAll("a", update).findLast((link) => link.href === focusedUrl)?.focus({ preventScroll: true });
  }
  const openCount = /^(\(\d+\) )?/;
  document.title = document.title.replace(openCount, latest.title.match(openCount)[0]);
}

// Background tabs poll too, because their title shows the number of open cases.
async function pollServer() {
  document.getElementById("disconnected").hidden = await refreshPage().then(() => true, () => false);
  setTimeout(pollServer, POLL_MS);
}

// Paging through a case's findings or flows reloads the page, which would drop the note.
function restoreDraft(form) {
  const key = `note ${location.pathname}`;
  const saveDraft = () => sessionStorage.setItem(key, form.note.value);
  form.note.value ||= sessionStorage.getItem(key) ?? "";
  saveDraft();
  form.note.addEventListener("input", saveDraft);
  form.addEventListener("submit", () => sessionStorage.removeItem(key));
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input:not([type=checkbox]), textarea")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const rows = selectAll("[data-row]");
  const step = { j: 1, k: -1 }[event.key];
  const target = step
    ? rows[Math.max(0, rows.indexOf(document.activeElement) + step)]
    : selectAll("[data-key]").find((element) => element.dataset.key === event.key);
  if (!target) return;
  event.preventDefault();
  // A button is only focused, so that no stray key decides a case.
  if (!step && target.href) target.click();
  else target.focus({ focusVisible: true });
}

document.addEventListener("keydown", handleKey);
if (document.body.dataset.poll) setTimeout(pollServer, POLL_MS);
if (document.forms.decision?.note) restoreDraft(document.forms.decision);
