"""Turns a folder of scanned pages into Markdown with `tokenloom batch`. It needs no server.

pip install docling-core
python examples/scans_to_markdown.py SCANS OUTPUT [MODEL]

If it is interrupted, a second run goes on with the pages that are left.
"""

import base64
import json
import subprocess
import sys
from pathlib import Path

from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

MEDIA_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".gif": "gif"}

if len(sys.argv) < 3:
    sys.exit(__doc__)
scans, output = Path(sys.argv[1]), Path(sys.argv[2])
model = sys.argv[3] if len(sys.argv) > 3 else "hf:ibm-granite/granite-docling-258M"
pages = sorted(path for path in scans.iterdir() if path.suffix.lower() in MEDIA_TYPES)
if not pages:
    sys.exit(f"{scans} has no file that ends in {', '.join(MEDIA_TYPES)}")
output.mkdir(parents=True, exist_ok=True)
source, target = output / "requests.jsonl", output / "replies.jsonl"

with source.open("w", encoding="utf-8") as file:
    for page in pages:
        data = base64.b64encode(page.read_bytes()).decode()
        url = f"data:image/{MEDIA_TYPES[page.suffix.lower()]};base64,{data}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "Convert this page to docling."},
        ]
        body = {
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "skip_special_tokens": False,  # The model marks up a page with these, as DocTags.
        }
        print(json.dumps({"custom_id": page.name, "body": body}), file=file)

command = ["tokenloom", "batch", model, source, target]
job = subprocess.run([sys.executable, "-m", *command], check=False)
source.unlink()

for line in target.read_bytes().splitlines() if target.exists() else ():
    row = json.loads(line)
    if row["error"]:
        print(f"{row['custom_id']}: {row['error']['message']}")
        continue
    [choice] = row["response"]["body"]["choices"]
    tags = DocTagsDocument.from_doctags_and_image_pairs([choice["message"]["content"]], None)
    markdown = output / f"{row['custom_id']}.md"
    text = DoclingDocument.load_from_doctags(tags).export_to_markdown()
    markdown.write_text(f"{text}\n", encoding="utf-8")
    print(markdown, *["(cut off)"] * (choice["finish_reason"] == "length"))
sys.exit(job.returncode)
