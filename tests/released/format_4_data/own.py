import datasets


def records():
    return datasets.load_from_disk("numbered")
