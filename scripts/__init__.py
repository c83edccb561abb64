"""The commands, one a file. Each imports the libraries only when it runs, so that --help is quick."""
