from covstep.cli.commands import main

main()
