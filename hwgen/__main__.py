from hwgen.cli.main import main

main()
