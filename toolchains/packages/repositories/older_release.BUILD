# A link to the directory, for a test to put in front of PYTHONPATH in a child process.
exports_files(["site-packages"])
