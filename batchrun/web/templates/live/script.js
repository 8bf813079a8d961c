// Every screen works as plain links and forms. This adds keys, and keeps the screen up to date.
const main = document.querySelector("main");
const LIVE = "main > [id], [data-live]";
const CONTROLS = "a, button, input, select, textarea, summary";

// The cookie has the token by now, and a bookmark should not.
const address = new URL(location);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

// Each part as the server last sent it. A person may have opened or typed something in it since.
const sent = new Map([...document.querySelectorAll(LIVE)].map((part) => [part.id, part.outerHTML]));

function isInUse(part) {
  const fields = [...part.querySelectorAll("input, select, textarea")];
  const selection = getSelection();
  return (
    fields.some((field) => field === document.activeElement || field.value !== (field.defaultValue ?? field.value)) ||
    [...part.querySelectorAll("option")].some((option) => option.selected !== option.defaultSelected) ||
    part.matches(":active") ||
    (!selection.isCollapsed && part.contains(selection.anchorNode))
  );
}

function replace(old, part) {
  const focused = old.contains(document.activeElement) && document.activeElement;
  const name = (control) => control.getAttribute("href") ?? control.textContent;
  old.replaceWith(part);
  const same = focused && [...part.querySelectorAll(CONTROLS)].find((other) => name(other) === name(focused));
  if (same) same.focus({ preventScroll: true });
}

// Returns whether all of it could be shown.
function show(page) {
  let isWhole = true;
  let above = null;
  for (const old of main.querySelectorAll(":scope > [id]")) {
    if (!page.getElementById(old.id) && !isInUse(old)) old.remove();
  }
  for (const fresh of page.querySelectorAll(LIVE)) {
    const old = document.getElementById(fresh.id);
    const isInMain = fresh.parentElement.matches("main");
    if (old && sent.get(fresh.id) === fresh.outerHTML) {
      // It is as it was.
    } else if (old && isInUse(old)) {
      isWhole = false;
    } else {
      const part = document.importNode(fresh, true);
      sent.set(fresh.id, fresh.outerHTML);
      if (old) replace(old, part);
      else if (above) above.after(part);
      else if (isInMain) main.prepend(part);
    }
    if (isInMain) above = document.getElementById(fresh.id);
  }
  return isWhole;
}

let seen = main.dataset.stamp;

async function refresh() {
  const notice = document.getElementById("offline");
  try {
    const response = await fetch(location, { headers: { Seen: seen || "nothing" } });
    notice.hidden = response.ok;
    notice.textContent = "This screen is no longer up to date. Reload it to see why.";
    if (response.status === 200) {
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      seen = show(page) ? page.querySelector("main").dataset.stamp : "";
    }
  } catch {
    notice.hidden = false;
    notice.textContent = "This screen is no longer up to date: batchrun view has ended.";
  }
}

async function keepUpToDate() {
  if (!document.hidden) await refresh();
  setTimeout(keepUpToDate, 1000);
}

if (!("still" in main.dataset)) setTimeout(keepUpToDate, seen ? 1000 : 300);

function move(step) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const place = rows.indexOf(document.activeElement);
  rows[place < 0 ? 0 : place + step]?.focus();
}

addEventListener("keydown", (event) => {
  const field = event.target.closest("input, select, textarea");
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (field) {
    if (event.key === "Escape") field.blur();
    if (event.key !== "Enter" || event.shiftKey || field.matches("input")) return;
    field.form.querySelector("button").click();
  } else if (event.key === "j" || event.key === "k") {
    move(event.key === "j" ? 1 : -1);
  } else {
    const control = [...document.querySelectorAll("[data-key]")].find((one) => one.dataset.key === event.key);
    if (!control || event.repeat) return;
    if (control.matches("input, select, textarea")) {
      control.focus();
      control.select?.();
    } else {
      control.click();
    }
  }
  event.preventDefault();
});

// Going back keeps what was typed into the form that led to the question.
document.querySelector("[data-back]")?.addEventListener("click", (event) => {
  if (history.length === 1) return;
  event.preventDefault();
  history.go(-event.target.dataset.back);
});

// A second press while the first is on its way would start the command twice.
let isSending = false;
addEventListener("pageshow", () => (isSending = false));
addEventListener("submit", (event) => {
  if (event.target.method !== "post" || event.target.matches("[action='/dismiss']")) return;
  if (isSending) event.preventDefault();
  isSending = true;
  event.submitter?.setAttribute("aria-busy", "true");
});
