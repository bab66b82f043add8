"""An answer from a folder of PDFs, with the page that it is on.

python examples/ask_your_pdfs.py FOLDER OUT QUESTION
"""

import sys

import pocketlm

documents, out, question = sys.argv[1:]
pocketlm.index(documents, out, progress=True)  # a second run reads only what has changed
result = pocketlm.ask(out, question)
if result["answer"] is None:
    sys.exit("Nothing relevant was found.")
passage = result["passages"][result["passage"]]
print(f"{result['answer']} ({passage['source']}, page {passage.get('page', 1)})")
