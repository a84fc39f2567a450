"""Prints each text of a `memfit predict` output, and the entities found in it."""

import json
import sys

with open(sys.argv[1], encoding="utf-8") as results:
    for row in map(json.loads, results):
        found = ", ".join(f"{entity['text']} ({entity['label']})" for entity in row["entities"])
        print(f"\n{row['id']}  {row['text']}\n     {found or 'no entities'}")
