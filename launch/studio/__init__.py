"""The studio: a Gradio page for each model, and the server that hosts them."""
