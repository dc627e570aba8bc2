from lowres.cli.app import main

main()
