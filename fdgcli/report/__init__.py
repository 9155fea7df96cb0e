"""What people read: figures, HTML pages, and users' names as text in CSV, Markdown and LaTeX."""
