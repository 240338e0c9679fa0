"""From a chat to tokens: its template, where its answers are, and which tokens are trained."""
