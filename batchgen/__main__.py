from batchgen.jobs.cli import main

main()
