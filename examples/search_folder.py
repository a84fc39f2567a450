"""Search a folder of Markdown or text files: memfit indexes it, DuckDB finds chunks, and memfit reranks them.

    python search_folder.py index ../docs index.parquet
    python search_folder.py search index.parquet "How do I resume a job that was killed?"

Run `index` again when the files have changed, and only the new chunks go through the model.
It needs `pip install duckdb`.
"""

import argparse
from pathlib import Path

import duckdb

import memfit

NEAREST = """
    SELECT path, start, text FROM read_parquet($index)
    ORDER BY list_cosine_similarity(embedding, $vector::FLOAT[]) DESC
    LIMIT 20
"""


def index(arguments: argparse.Namespace) -> None:
    receipt = memfit.predict(
        arguments.embedder,
        arguments.folder,
        arguments.index,
        chunk=128,
        reuse=arguments.index if arguments.index.exists() else None,
        overwrite=True,  # the old index stays in place until the new one is whole
        budget=arguments.budget,
    )
    print(f"{receipt.rows} chunks, {receipt.counts['reused']} of them reused")


def search(arguments: argparse.Namespace) -> None:
    with memfit.load(arguments.embedder, budget=arguments.budget) as embedder:
        vector = embedder.embed_query(arguments.query)
    found = duckdb.execute(NEAREST, {"index": str(arguments.index), "vector": vector}).fetchall()
    with memfit.load(arguments.reranker, budget=arguments.budget) as reranker:
        hits = reranker.rank(arguments.query, [text for _, _, text in found], top_k=3)
    for hit in hits:
        path, start, text = found[hit["corpus_id"]]
        print(f"{hit['score']:6.2f}  {path}, from character {start}: {' '.join(text.split())[:200]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--budget", default="200MiB")
    commands = parser.add_subparsers(required=True)
    indexing, searching = commands.add_parser("index"), commands.add_parser("search")
    indexing.add_argument("folder")
    for command, run in ((indexing, index), (searching, search)):
        command.add_argument("index", type=Path, help="a .parquet file")
        command.set_defaults(run=run)
    searching.add_argument("query")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
