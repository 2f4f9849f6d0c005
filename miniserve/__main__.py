from miniserve.cli import main

main()
