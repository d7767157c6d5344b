from heatproof.cli.main import main

main()
