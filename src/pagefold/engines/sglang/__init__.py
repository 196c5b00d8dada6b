"""SGLang's attention backend. SGLang finds it by an entry point, so it has no public names."""
