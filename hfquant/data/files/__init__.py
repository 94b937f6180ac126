"""A reader for each kind of file or place: delimited text, JSON, CoNLL, folders of media, URLs and Hub datasets."""
