# A Hugging Face model: a hub id, a folder or a config.json.
id: ???
