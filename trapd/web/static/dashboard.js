// Tooltips, forms that submit on change, confirmations, and the copy button.
// The listeners are on the document, because refresh.js replaces the page's content.

const TOOLTIP_OFFSET_PX = 14;
const tooltip = Object.assign(document.createElement("div"), { className: "tooltip", hidden: true });
document.body.append(tooltip);

function updateTooltip(event) {
  const text = event.target.dataset?.tooltip;
  tooltip.hidden = !text;
  if (!text) return;
  tooltip.textContent = text;
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth;
  tooltip.style.left = `${Math.max(Math.min(event.clientX - tooltip.offsetWidth / 2, maxLeft), 0)}px`;
  tooltip.style.top = `${event.clientY - tooltip.offsetHeight - TOOLTIP_OFFSET_PX}px`;
}

async function copyText(button) {
  const source = document.getElementById(button.dataset.copy);
  // If the browser denies the clipboard, the selection is ready to be copied by hand.
  getSelection().selectAllChildren(source);
  try {
    await navigator.clipboard.writeText(source.textContent);
  } catch {
    return;
  }
  getSelection().removeAllRanges();
  button.textContent = button.dataset.done;
}

function handleClick(event) {
  const { confirm: question, copy } = event.target.dataset;
  if (question && !confirm(question)) event.preventDefault();
  if (copy) copyText(event.target);
}

// On a phone, the selected tab may be outside its scrolling row.
for (const tab of document.querySelectorAll(".tabs [aria-current]")) {
  tab.parentElement.scrollLeft = tab.offsetLeft - (tab.parentElement.clientWidth - tab.offsetWidth) / 2;
}
document.addEventListener("pointermove", updateTooltip);
document.addEventListener("pointerdown", updateTooltip);
document.addEventListener("scroll", () => (tooltip.hidden = true));
document.addEventListener("click", handleClick);
document.addEventListener("change", ({ target }) => "submit" in target.dataset && target.form.submit());
