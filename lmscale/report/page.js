// Shows the examples of the chosen task and shot count. Without scripts, all are shown.
const choice = document.getElementById("choice");
if (choice) {
  const sets = document.querySelectorAll(".examples");
  const show = () => sets.forEach((set, index) => (set.hidden = index !== choice.selectedIndex));
  choice.addEventListener("change", show);
  choice.parentElement.hidden = false;
  show();
}
