// Each block of commands gets a button that copies it. Selecting it first also serves where the clipboard is closed.
for (const block of document.querySelectorAll(".commands pre")) {
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(block);
    const copied = await navigator.clipboard?.writeText(`${block.textContent}\n`).then(() => true, () => false);
    copy.textContent = copied ? "Copied" : "Press Ctrl+C";
  });
  copy.addEventListener("blur", () => (copy.textContent = "Copy"));
  block.before(copy);
}
