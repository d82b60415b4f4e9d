$PROBLEM Warfarin, concentration and prothrombin complex activity
; covstep reads these two records alone. The model is in base.R.
$INPUT ID TIME AMT OBS=DV DVID EVID WT AGE SEX FLAG
$DATA warfarin.dat IGNORE=@ IGNORE=(FLAG.EQN.1)  ; FLAG marks concentrations recorded as 0
