from covstep.cli import main

main()
