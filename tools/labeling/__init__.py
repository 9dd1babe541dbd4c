"""The file of labels that `label` adds to, and the page to label from."""
