"""Self-contained HTML pages, which load nothing and run no script: the report, and `review.html`."""
